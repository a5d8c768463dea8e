"""The proxy between an agent and its model, which sees each call, records it, and replays main's."""
