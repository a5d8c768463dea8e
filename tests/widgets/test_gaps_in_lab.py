"""The marked rules and the drafted cases in a real JupyterLab. The agent and the model are simulated."""

import shutil

from playwright.sync_api import expect

from evalkit.store.cases import read_cases
from evalkit.store.files import packaged
from tests.fakes.fruit_shop import GOOD_DRAFT, PEARS, fruit_shop
from tests.fakes.jupyter_lab import PATIENCE_MS, button, reload_page, restart_kernel, run_all_again

expect.set_options(timeout=PATIENCE_MS)


def test_a_draft_is_paid_for_once_outlives_the_page_and_the_kernel_and_is_saved_on_a_click(lab, page):
    with fruit_shop(lab.root / "shop") as shop:
        lab.run_all(page, shop.folder / shutil.copy(packaged("notebooks") / "author_cases.ipynb", shop.folder))
        expect(button(page, "Draft cases")).to_be_hidden()
        shop.mutate()
        expect(page.locator(".ek-marked > .ek-bad")).to_contain_text(PEARS)
        assert shop.requests == []

        button(page, "Draft cases").dblclick()
        expect(page.locator(".ek-offer")).to_contain_text(GOOD_DRAFT["input"])
        draws = shop.draws()
        reload_page(page)
        expect(page.locator(".ek-offer")).to_contain_text("model-written")
        restart_kernel(page)
        run_all_again(page)
        button(page, "Add").dblclick()
        expect(button(page, "Added")).to_be_disabled()
        expect(page.get_by_text("These marks are from before a change to the cases")).to_be_visible()
        assert page.locator(".jp-OutputArea :is(img[src=x], mjx-container, .MathJax)").count() == 0
        assert (len(shop.requests), shop.draws(), len(read_cases(shop.folder / "cases.jsonl"))) == (1, draws, 1)

        button(page, "Save").click()
        expect(page.get_by_text("Saved cases.jsonl.")).to_be_visible()
        assert [case.tags for case in read_cases(shop.folder / "cases.jsonl")] == [[], ["model-written"]]
        assert page.outside_requests == []
