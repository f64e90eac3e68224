import io
import threading

from snugfit.training.display import Display, log


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_text_cannot_drive_the_terminal_or_the_markup(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with Display(terminal := Terminal()) as display:
        display.show("[red]reading")
        log.info("%s", "[bold]a[/oops] :smile: \x1b]0;title\x07")
    assert "[bold]a[/oops] :smile: \\x1b]0;title\\x07" in terminal.getvalue()
    assert "[red]reading" in terminal.getvalue()


def test_a_terminal_gets_a_bar_and_a_pipe_gets_plain_lines(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal, pipe = Terminal(), io.StringIO()
    for stream in (terminal, pipe):
        with Display(stream) as display:
            display.advance(1, 2, "loss 1.5")
            log.info("news")
    assert "loss 1.5" in terminal.getvalue()
    assert pipe.getvalue() == "news\n"


def test_a_long_silence_is_broken():
    heard = threading.Event()

    class Listener(io.StringIO):
        def write(self, text):
            if "Still at work: saving" in text:
                heard.set()

    with Display(Listener(), longest_silence=0.01) as display:
        display.show("saving")
        assert heard.wait(60)
