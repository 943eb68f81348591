"""Attaching pictures, and what the page says of those that the model does not get."""

from playwright.sync_api import expect

from tests.images.seeing import FILES, data_url, save_seeing
from tests.server.process import serving

from .using import CHAT, button

_PASTE = """(bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "shot.png", { type: "image/png" }));
  const paste = new ClipboardEvent("paste", { clipboardData, bubbles: true });
  document.activeElement.dispatchEvent(paste);
}"""


def test_a_picture_for_a_text_model_is_refused_and_comes_back(page):
    expect(button(page, "Attach a picture")).to_be_hidden()
    page.evaluate(_PASTE, list(FILES[0].read_bytes()))
    expect(button(page, "Remove picture")).to_have_count(1)
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("not images")
    button(page, "Remove picture 1").click()
    expect(page.locator("img")).to_have_count(0)


def test_pictures_are_attached_or_pasted_and_stay_in_the_history(browser, vision_extra, tmp_path):
    with serving("--model", save_seeing(tmp_path, "qwen3_5"), "--max-tokens", 4) as url:
        page = browser.new_page()
        page.goto(url)
        with page.expect_file_chooser() as chooser:
            button(page, "Attach a picture").click()
        chooser.value.set_files(FILES[0])
        expect(button(page, "Remove picture")).to_have_count(1)
        page.evaluate(_PASTE, list(FILES[1].read_bytes()))
        expect(button(page, "Remove picture")).to_have_count(2)
        button(page, "Send").click()
        expect(page.locator(".outcome")).to_contain_text("Drafting on")
        expect(button(page, "Send")).to_be_visible()

        page.reload()
        expect(page.locator("article img")).to_have_count(2)
        page.get_by_label("Message").fill("And?")
        with page.expect_response(CHAT) as sent:
            button(page, "Send").click()
        first, _, second = sent.value.request.post_data_json["messages"]
        assert sent.value.ok and second["content"] == "And?"
        urls = [part["image_url"]["url"] for part in first["content"][:2]]
        assert urls == [data_url(file.read_bytes()) for file in FILES]
        page.close()
