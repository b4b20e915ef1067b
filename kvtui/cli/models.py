"""`kvtui models`: list the models that the app's picker offers."""

from msgspec.structs import asdict
from rich.cells import cell_len, set_cell_size

from kvtui.cli.console import Reporter, print_json
from kvtui.cli.options import Switch
from kvtui.units import parse_bytes, printable


def models(
    *, device: str | None = None, device_memory: str | None = None, json: Switch = False, debug: Switch = False
) -> None:
    """List the models on this machine and some to download, and say whether each fits.

    Parameters
    ----------
    device
        cpu, cuda or cuda:1. Default: the best there is.
    device_memory
        The most VRAM to take, such as 12GiB. Default: what is free.
    json
        One JSON object for each model.
    debug
        Show a traceback on failure.
    """
    limit = None if device_memory is None else parse_bytes(device_memory)
    from kvtui.session.survey import survey

    machine = survey(device, device_memory=limit)
    if json:
        for model in machine.models:
            print_json(asdict(model))
        return
    names = [" ".join(printable(model.name).splitlines()) for model in machine.models]
    for name, model in zip(names, machine.models, strict=True):
        verdict = "recommended" if model.recommended else "fits" if model.fits else "too large"
        print(f"{set_cell_size(name, max(map(cell_len, names)))}  {verdict:<11}  {printable(model.note)}")
    Reporter().say(f"On {machine.description}. Choose one with -m NAME, or set KVTUI_MODEL.")
