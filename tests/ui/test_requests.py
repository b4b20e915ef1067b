"""`kvtui --port`: a real client's request, served by the app's engine and opened in its panes."""

import asyncio
from contextlib import closing

import httpx
from msgspec.structs import replace

from kvtui.recording.requests import RequestLog
from kvtui.server.access import Access
from kvtui.server.app import Server
from kvtui.session.worker import Engine, Host
from kvtui.ui.app import KvtuiApp
from tests.tiny import prose
from tests.ui.fake_engine import screen_text, send
from tests.ui.test_with_the_engine import shown


def test_a_request_is_listed_and_shows_the_lines_of_its_prompt(settings_for, tmp_path):
    settings, server = settings_for(max_new_tokens=4), Server(Access(port=0), lambda line: None)
    host = Host(server, replace(settings, max_new_tokens=3), False, None, RequestLog(tmp_path, server.url))
    engine = Engine(settings.device, host=host)
    body = {"messages": [{"role": "user", "content": "[b]Why\nnot?"}]}

    async def scenario():
        app = KvtuiApp(engine, settings, first_run=True, requests=host.requests)
        async with app.run_test(size=(120, 40)) as pilot, httpx.AsyncClient(trust_env=False, timeout=180) as client:
            assert (await client.post(f"{server.url}/chat/completions", json=body)).status_code == 503
            await pilot.press("enter")
            await shown(pilot, "Serving requests at")
            reply = (await client.post(f"{server.url}/chat/completions", json=body)).json()
            assert "error" not in reply, reply
            await pilot.press("f10")
            await shown(pilot, "done")
            row = next(line for line in screen_text(app).splitlines() if "done" in line).strip("│ ").split()
            assert row[:2] + row[-4:] == ["[b]Why", "not?", str(reply["usage"]["prompt_tokens"]), "0", "3", "done"]
            await pilot.press("enter")
            await shown(pilot, "prompt:")
            assert len(app.panes.inspector.turn) == 3 and app.panes is not app.main
            await pilot.press("escape", "escape")
            await send(pilot, "And mine?")
            await shown(pilot, "prose600.txt:")

    with closing(server), closing(host.requests):
        try:
            asyncio.run(scenario())
        finally:
            assert engine.close(30)


def test_a_long_request_over_the_text_names_its_earlier_messages(settings_for, tmp_path):
    settings, server = settings_for(max_new_tokens=3), Server(Access(port=0), lambda line: None)
    host = Host(server, settings, True, None, RequestLog(tmp_path, server.url))
    engine, said = Engine(settings.device, host=host), [prose(900, seed) for seed in range(1, 6)]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]

    async def scenario():
        app = KvtuiApp(engine, settings, first_run=True, requests=host.requests)
        async with app.run_test(size=(120, 40)) as pilot, httpx.AsyncClient(trust_env=False, timeout=180) as client:
            await pilot.press("enter")
            await shown(pilot, "Serving requests at")
            assert (await client.post(f"{server.url}/chat/completions", json={"messages": messages})).is_success
            await pilot.press("f10")
            await shown(pilot, "done")
            await pilot.press("enter")
            await shown(pilot, "% of the text and earlier turns")
            digest = app.panes.inspector.view.digest
            read = [source for source in digest.sources if source.in_turn]
            assert read and {source.file for source in app.panes.inspector.turn.cited} == {"prose600.txt"}
            for source in read:
                words = digest.text.excerpt(source.start, source.stop).strip()
                assert words in said[int(source.place.removeprefix("message ")) - 1]

    with closing(server), closing(host.requests):
        try:
            asyncio.run(scenario())
        finally:
            assert engine.close(30)
