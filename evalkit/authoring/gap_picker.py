"""The marked rules under the coverage, and the widget that drafts cases for the gaps."""

from functools import cache, partial

import ipywidgets as w

from evalkit.authoring.editor import CaseEditor
from evalkit.authoring.gaps import DRAWS, MOST_DRAFTS, DraftedCase, Gap, draft_cases, kept_drafts
from evalkit.authoring.marked_rules import MarkedRules
from evalkit.authoring.suggestions import tool_coverage
from evalkit.integrations.jupyter.widgets import (
    Inputs,
    Notice,
    Work,
    changing,
    column,
    html,
    option,
    replace_children,
    row,
    set_shown,
    watch,
)
from evalkit.views.html import render


class GapPicker:
    """The widget that shows the marked rules, and offers drafted cases for a missed rule or an uncovered tool."""

    def __init__(self, editor: CaseEditor) -> None:
        self._editor, self._folder = editor, editor.authoring.folder
        self._marked = MarkedRules(self._folder)
        self._shown: object = None
        self.rules, self.notice, self._price, self.offers = html(), Notice(), html(look="ek-hint"), column()
        self.inputs = Inputs({"gap": w.Dropdown(tooltip="The gap to draft cases for")}, lambda *_: self._turn())
        self.inputs["gap"].layout.width = "min(100%, 40em)"
        self.draft = self.notice.slow_button("Draft cases", self._draft, waiting="Drafting cases...", is_long=True)
        bar = row(html("<h3>Cases for the gaps</h3>"), self.inputs["gap"], self.draft, look="ek-bar")
        self._drafting = column(bar, self._price, self.notice.widget, self.offers, look="ek-section")
        self.widget = column(self.rules, self._drafting)
        editor.listeners.append(self.refresh)
        self.refresh()

    def follow_files(self) -> None:
        watch(lambda: self._marked.files, self._read, self.notice)

    def refresh(self) -> None:
        authoring, result = self._editor.authoring, self._marked.result
        self.rules.value = self._marked.html(cases := authoring.book.cases)
        gaps = [Gap(rule.text, result.file) for rule in result.rules if rule.outcome == "missed"] if result else []
        gaps += [Gap(tool.name) for tool in tool_coverage(cases, authoring.tools) if not tool.case_ids]
        gap = self.inputs["gap"].value if self.inputs["gap"].value in gaps else next(iter(gaps), None)
        options = [(option(f"{'Rule' if each.file else 'Tool'}: {each.text}"), each) for each in dict.fromkeys(gaps)]
        self.inputs.offer("gap", options, gap)
        set_shown(self._drafting, bool(gaps))
        if gap:
            self._list_offers(gap)

    def _list_offers(self, gap: Gap) -> None:
        found = kept_drafts(self._folder, gap)
        is_finished = bool(found and found.is_finished(self._folder, gap))
        drafts = list(zip(found.drafts, found.refusals(), strict=True)) if found and is_finished else []
        has_offers = any(not refusal for _, refusal in drafts)
        self.draft.description = "Draft again" if is_finished else "Try the drafts" if found else "Draft cases"
        costs = ["one call to the suite's model"] * (is_finished or not found)
        costs += [f"up to {2 * DRAWS * MOST_DRAFTS} draws"] * bool(gap.file)
        self._price.value = f"It costs {' and '.join(costs)}."
        for widget in (self.draft, self._price):
            set_shown(widget, not has_offers)
        prompts = {draft.prompt for draft in self._editor.book.drafts if not draft.is_deleted}
        if self._shown == (state := (gap, drafts, [draft.input in prompts for draft, _ in drafts])):
            return
        self._shown, rows = state, []
        for draft, refusal in sorted(drafts, key=lambda pair: bool(pair[1])):
            values = {"table": draft.table(gap), "refusal": refusal, "draws": DRAWS if gap.file else 0}
            rows.append(text := html(render("authoring/templates/offer.html", **values)))
            if not refusal:
                add = self.notice.button("Added" if draft.input in prompts else "Add", partial(self._add, gap, draft))
                add.disabled = draft.input in prompts
                rows[-1] = row(add, text, look="ek-offer")
        replace_children(self.offers, rows)

    def _read(self) -> None:
        self._marked = MarkedRules(self._folder)
        self.refresh()

    def _turn(self) -> None:
        self.notice.say(None)
        self.refresh()

    def _draft(self) -> Work:
        gap, tools = self.inputs["gap"].value, sorted(self._editor.authoring.tools)
        found = kept_drafts(self._folder, gap)
        again = bool(found and found.is_finished(self._folder, gap) and all(found.refusals()))

        def work() -> str | None:
            try:
                refusals = draft_cases(self._folder, gap, tools, again=again).refusals()
            finally:
                with changing:
                    self.refresh()
            if not refusals:
                return "The model wrote no usable case."
            return "No draft was shown to protect the rule." if all(refusals) else None

        return work

    def _add(self, gap: Gap, draft: DraftedCase) -> str | None:
        if any(each.prompt == draft.input and not each.is_deleted for each in self._editor.book.drafts):
            return None
        self._editor.open(added := self._editor.book.add(draft.table(gap)))
        return f'"{added.id}" is open in the form above. Read its checks, then save.'


@cache
def gap_picker(editor: CaseEditor) -> GapPicker:
    """An editor has one, so that a cell that is run again cannot start the same paid work twice."""
    picker = GapPicker(editor)
    picker.follow_files()
    return picker
