"""The suite's fixture. Each draw gets a shop of its own, whose end state the cases can check."""


class Shop:
    def __init__(self, case):
        self.refunds = []

    def state(self):
        return {"refunds": self.refunds}
