import pytest

from tests.playground import browsers
from tests.playground.browsers import expect
from tests.playground.user import READ_CODE, on_a_desktop
from tests.support import projects
from tests.support.waiting import wait_until

pytestmark = pytest.mark.full

BODY = "total = first + second\n    total *= 2\n    return total"
HEAD = "def add(first, second):\n    "


def test_a_suggestion_is_typed_through_and_accepted_by_word_by_line_and_whole(user, script):
    script.say(BODY)
    user.write(HEAD)
    user.wait_for_suggestion(BODY)
    script.say("")
    user.keyboard.type("to")
    user.keyboard.press("Control+ArrowRight")
    assert user.text == HEAD + "total"
    user.keyboard.press("Control+ArrowDown")
    assert user.text == HEAD + "total = first + second"
    user.keyboard.press("Tab")
    assert user.text == HEAD + BODY
    expect(user.code.locator(".keyword")).to_have_text(["def", "return"])

    for _ in range(3):
        user.keyboard.press("Control+z")
    assert user.text == HEAD + "to"
    user.keyboard.press("Control+Shift+z")
    assert user.text == HEAD + "total"


def test_accept_and_stop_are_in_reach_without_keys(user, script):
    script.say(BODY + "\n    # and so on, and on", hold_after=len(BODY))
    user.write(HEAD)
    expect(user.ghost).to_be_attached()
    assert all(user.sees(user.button(name)) for name in ("Stop", "Accept", "Line", "Word"))
    user.push("Stop")
    user.wait_until_idle()

    script.say(BODY)
    user.push("Dismiss")
    user.push("Suggest")
    user.wait_for_suggestion(BODY)
    for name, accepted in (("Word", "total"), ("Line", "total = first + second"), ("Accept", BODY)):
        user.push(name)
        assert user.text == HEAD + accepted
    expect(user.code).to_be_focused()


@pytest.mark.parametrize("code", ["x = " + "1 + " * 80, "x = 1\n" * 90 + "y = "], ids=["long line", "long file"])
def test_what_tab_inserts_and_the_caret_stay_in_sight(user, script, code):
    reply = "sum([\n    first,\n    second,\n])"
    script.say(reply)
    user.write(code)
    user.wait_for_suggestion(reply)
    assert user.sees(user.ghost)
    script.say("")
    user.keyboard.press("Tab")
    user.keyboard.type("\n" * 30 + "here")
    assert user.sees(user.code.locator("div").last)


def test_tab_brings_back_a_suggestion_that_was_scrolled_away_before_it_inserts_it(user, script):
    script.say("42")
    user.write(code := "x = 1\n" * 90 + "y = ")
    user.wait_for_suggestion("42")
    user.code.evaluate("(code) => code.scrollTo(0, 0)")
    user.keyboard.press("Tab")
    assert (user.text, user.sees(user.ghost)) == (code, True)
    user.keyboard.press("Tab")
    assert user.text == code + "42"


def test_a_click_below_a_suggestion_of_several_lines_lands_where_it_was_aimed(user, script):
    lines = ["values = ", *(f"line_{number} = {number}" for number in range(8))]
    user.write("\n".join(lines))
    user.keyboard.press("Control+Home")
    user.keyboard.press("End")
    script.say(reply := "[\n    1,\n    2,\n    3,\n    4,\n]")
    user.keyboard.press("Control+Enter")
    user.wait_for_suggestion(reply)

    box = user.code.get_by_text("line_1").bounding_box()
    x, y = box["x"] + box["width"] - 20, box["y"] + box["height"] / 2
    if user.has_touch:
        user.page.touchscreen.tap(x, y)
    else:
        # A hand moves a little while the button is down.
        user.page.mouse.move(x, y)
        user.page.mouse.down()
        user.page.mouse.move(x + 2, y, steps=4)
        user.page.mouse.up()
    expect(user.ghost).to_have_count(0)
    user.keyboard.type("!")
    lines[2] += "!"
    assert user.text == "\n".join(lines)


def test_selecting_dismisses_a_suggestion_and_tab_then_indents_the_selection(user, script):
    script.say("2")
    user.write("a = 1\n\nb = ")
    user.wait_for_suggestion("2")
    user.keyboard.press("Control+a")
    expect(user.ghost).to_have_count(0)
    user.keyboard.press("Tab")
    assert user.text == "    a = 1\n\n    b = "
    user.keyboard.press("Shift+Tab")
    assert user.text == "a = 1\n\nb = "


def test_tab_and_enter_indent_and_escape_then_tab_leaves(user):
    user.write("if x:")
    user.keyboard.type("\ny\n")
    user.keyboard.press("Tab")
    assert user.text == "if x:\n    y\n        "
    user.keyboard.press("Backspace")
    assert user.text == "if x:\n    y\n    "
    expect(user.code).to_be_focused()
    user.keyboard.press("Escape")
    user.keyboard.press("Tab")
    expect(user.button("Suggest")).to_be_focused()
    assert user.text == "if x:\n    y\n    "


def test_cutting_pasting_and_deleting_take_the_text_exactly(user):
    user.write(code := "one = '<b>'\n\n\ttwo  # 👩‍💻")
    user.keyboard.press("Control+a")
    user.keyboard.press("Control+x")
    assert (user.text, user.clipboard) == ("", code)
    user.page.evaluate("(text) => navigator.clipboard.writeText(text)", code.replace("\n", "\r\n"))
    user.keyboard.press("Control+v")
    assert user.text == code
    user.keyboard.press("Backspace")
    assert user.text == "one = '<b>'\n\n\ttwo  # "
    for key in ("Control+Home", "Control+Delete", "End", "Delete", "ArrowDown", "Home", "Backspace"):
        user.keyboard.press(key)
    assert user.text == " = '<b>'\ttwo  # "


@pytest.mark.parametrize("code", ["name = ", "# name\n"], ids=["in a line", "on an empty line"])
def test_an_input_method_composes_beside_a_suggestion(user, script, code):
    script.say("None")
    user.write(code)
    user.wait_for_suggestion("None")
    input_method = user.page.context.new_cdp_session(user.page)
    for text in ("に", "にほ", "にほん"):
        input_method.send("Input.imeSetComposition", {"text": text, "selectionStart": 1, "selectionEnd": 1})
    assert (user.text, user.ghost.count()) == (code + "にほん", 0)
    input_method.send("Input.insertText", {"text": "日本"})
    user.keyboard.type("!")
    assert user.text == code + "日本!"
    for undone in (code + "日本", code):
        user.keyboard.press("Control+z")
        assert user.text == undone


def test_the_confidence_slider_withholds_what_the_model_doubts(user, script):
    script.say("first + second")  # forced on a random model, which finds it most unlikely
    user.write("total = ")
    user.wait_for_suggestion("first + second")
    user.field("Confidence").fill("0.5")
    expect(user.page.get_by_role("status")).to_have_text("No suggestion at this confidence")
    expect(user.ghost).to_have_count(0)
    user.field("Confidence").fill("0")
    user.wait_for_suggestion("first + second")


def test_the_context_shows_markers_passages_and_what_came_from_the_cache(user, script):
    script.say("1, 2)")
    user.write(projects.IMPORT + "area = area_of_ring(")
    user.wait_for_suggestion("1, 2)")
    user.keyboard.press("Control+Enter")
    user.wait_for_suggestion("1, 2)")
    user.open_panel("Context")
    expect(user.page.locator("#passages")).to_contain_text("shapes.py:")
    expect(user.page.locator("#passages")).to_contain_text(projects.DEFINITION)
    prompt = user.field("The whole prompt")
    expect(prompt).to_contain_text("area = area_of_ring")
    expect(prompt.locator("mark")).to_contain_text("<|fim_prefix|>")
    cached, total = map(int, user.page.locator("#cached").text_content().split(" of "))
    assert 0 < cached < total
    expect(user.page.locator("#prompt-size")).to_contain_text(f"{cached} from the cache, {total - cached} prefilled")


def test_typing_accepting_and_undoing_in_firefox(scripted_server, script):
    with browsers.firefox() as firefox:

        def suggestion():
            return firefox.evaluate("() => document.querySelector('.ghost')?.dataset.text")

        firefox.command("url", url=scripted_server.url)
        firefox.press(firefox.CONTROL, "a")
        firefox.type(f"def add(first, secondd{firefox.BACKSPACE}):")
        script.say(BODY)
        firefox.press(firefox.ENTER)
        wait_until(lambda: suggestion() == BODY, suggestion)
        assert firefox.evaluate(READ_CODE) == HEAD

        firefox.type("to")
        firefox.press(firefox.CONTROL, firefox.RIGHT)
        assert firefox.evaluate(READ_CODE) == HEAD + "total"
        firefox.press(firefox.TAB)
        assert firefox.evaluate(READ_CODE) == HEAD + BODY
        firefox.press(firefox.CONTROL, "z")
        assert firefox.evaluate(READ_CODE) == HEAD + "total"
        firefox.press(firefox.CONTROL, firefox.SHIFT, "z")
        firefox.type(f"{firefox.ENTER}{firefox.BACKSPACE * 2}!")
        assert firefox.evaluate(READ_CODE) == HEAD + BODY + "!"


@pytest.mark.parametrize("screen", ["phone"])
@pytest.mark.parametrize("separator", ["\n", " "], ids=["lines", "a line that wraps"])
def test_accept_inserts_only_what_is_in_sight_above_a_keyboard(user, script, separator):
    user.page.set_viewport_size({"width": 375, "height": 340})
    user.set_options(max_tokens="400")
    script.say(reply := separator.join(f"the_value_of_item_{number}," for number in range(9)))
    user.write(code := "values = ")
    user.wait_for_suggestion(reply)
    assert not user.sees(user.ghost)
    script.say("")
    user.push("Accept")
    assert 1 <= user.text.count(",") <= user.code.bounding_box()["height"] // 23
    assert user.text + user.ghost.get_attribute("data-text") == code + reply
    for _ in range(8):
        if user.ghost.count():
            user.push("Accept")
    assert user.text == code + reply


def test_tab_accepts_after_a_click_on_stop_or_on_the_slider(user, script):
    script.say(BODY + "\n    # and so on, and on", hold_after=len(BODY))
    user.write(HEAD)
    expect(user.ghost).to_be_attached()
    user.push("Stop")
    user.wait_until_idle()
    script.say("")
    user.keyboard.press("Tab")
    assert user.text.startswith(HEAD + "total")

    script.say("1")
    user.write("x = ")
    user.wait_for_suggestion("1")
    slider = user.field("Confidence")
    (slider.tap if user.has_touch else slider.click)(position={"x": 4, "y": 8})  # it stays off
    user.wait_for_suggestion("1")
    user.keyboard.press("Tab")
    assert user.text == "x = 1"


@pytest.mark.parametrize("reply", ["nacci(3)", ""])
def test_the_context_shows_the_word_that_healing_took_back(user, script, reply):
    note = user.page.get_by_text("Token healing took back")
    script.say(reply)
    user.write("x = fibo")
    user.open_panel("Context")
    expect(user.field("The whole prompt").locator(".taken-back")).to_have_text("fibo")
    expect(note).to_be_visible()
    user.complete("x = fibo")
    expect(user.field("The whole prompt")).to_have_text("x = fibo")
    expect(note).to_be_hidden()


def test_a_closing_bracket_outdents_and_a_comment_does_not_indent(user):
    user.write("# note:")
    user.keyboard.type("\nif x:  # why\ny = {\n'(': 1,\n}")
    assert user.text == "# note:\nif x:  # why\n    y = {\n        '(': 1,\n    }"


@pytest.mark.parametrize("screen", ["phone"])
def test_the_buttons_keep_what_an_input_method_is_composing(user, script):
    input_method = user.page.context.new_cdp_session(user.page)

    def compose(text):
        input_method.send("Input.imeSetComposition", {"text": text, "selectionStart": 3, "selectionEnd": 3})

    user.write("x = ")
    compose("tot")
    script.say("al")
    user.push("Suggest")
    user.wait_for_suggestion("al")
    script.say(" + 1")
    user.push("Accept")
    assert user.text == "x = total"

    user.wait_for_suggestion(" + 1")
    accept = user.button("Accept").bounding_box()
    compose("led")
    user.page.touchscreen.tap(accept["x"] + 20, accept["y"] + 10)
    user.keyboard.type("!")
    assert user.text == "x = totalled!"


@on_a_desktop
def test_tab_indents_after_escape_has_dismissed_a_suggestion(user, script):
    script.say("pass")
    user.write("x = 1\n")
    user.wait_for_suggestion("pass")
    user.keyboard.press("Escape")
    user.keyboard.press("Tab")
    user.keyboard.type("y")
    assert user.text == "x = 1\n    y"


@on_a_desktop
def test_a_suggestion_taller_than_the_editor_leaves_the_line_of_the_caret_in_sight(user, script):
    user.set_options(max_tokens="400")
    script.say(reply := "".join(f"\n    {number}," for number in range(40)))
    user.write("x = 1\n" * 90 + "numbers = [")
    user.wait_for_suggestion(reply)
    assert user.code.locator("div").last.bounding_box()["y"] >= user.code.bounding_box()["y"]


@on_a_desktop
def test_a_double_click_below_a_suggestion_selects_the_word_that_it_was_aimed_at(user, script):
    user.write("values = \n" + "\n".join(f"line_{number}" for number in range(8)))
    user.keyboard.press("Control+Home")
    user.keyboard.press("End")
    script.say(reply := "[\n    1,\n    2,\n]")
    user.keyboard.press("Control+Enter")
    user.wait_for_suggestion(reply)
    user.code.get_by_text("line_1").dblclick(position={"x": 70, "y": 10}, delay=30)
    expect(user.ghost).to_have_count(0)
    assert user.page.evaluate("String(getSelection())") == "line_1"


@on_a_desktop
def test_a_suggestion_that_grows_does_not_undo_scrolling(user, script):
    script.say(BODY, hold_after=30)
    user.write("x = 1\n" * 90 + HEAD)
    expect(user.ghost).to_be_attached()
    user.code.evaluate("(code) => code.scrollTo(0, 100)")
    script.release()
    user.wait_for_suggestion(BODY)
    assert user.code.evaluate("(code) => code.scrollTop") == 100


@on_a_desktop
def test_keys_go_to_the_code_after_a_click_on_the_model_or_on_context(user, script):
    script.say("1")
    user.write("x = ")
    user.wait_for_suggestion("1")
    user.push("Context")
    user.keyboard.press("Tab")
    assert user.text == "x = 1"

    user.wait_for_suggestion("1")
    script.say("2")
    user.field("Model").dispatch_event("pointerdown")  # Playwright cannot click in a menu's own list
    user.field("Model").focus()
    user.field("Model").select_option(label="talker")
    user.wait_for_suggestion("2")
    user.keyboard.press("Tab")
    user.push("Context")
    user.keyboard.type("+ y")
    assert user.text == "x = 12+ y"


@on_a_desktop
def test_the_context_says_that_nothing_in_the_repository_matched(user):
    user.write("zzz")
    user.open_panel("Context")
    expect(user.field("The whole prompt")).to_contain_text("zzz")
    expect(user.page.get_by_text("Nothing in the repository matched")).to_be_visible()
    expect(user.page.get_by_text("--repository")).to_be_hidden()
