import re
from dataclasses import astuple
from random import Random

from epp.config.resolved import ScrapeSettings
from epp.scrape.engines import Engines
from epp.scrape.reader import Reader


def family(name, *samples):
    return f"# HELP {name} Text.\n# TYPE {name} gauge\n" + "".join(f"{name}{sample}\n" for sample in samples)


def test_it_agrees_with_a_full_search_as_pages_change():
    waiting, running, lora = (
        f"vllm:{name}" for name in ("num_requests_waiting", "num_requests_running", "lora_requests_info")
    )
    filler = family("other", *[" 1"] * 400)
    adapters = '{max_lora="2",running_lora_adapters="a",waiting_lora_adapters=""} 1.7e9'
    pages = [
        family(waiting, " 1") + filler + family(running, " 2"),
        family(waiting, " 1") + filler + family(running, " 2"),
        family(waiting, " 30") + filler + family(running, " 4").rstrip(),
        family(waiting, '{engine="0"} 1', '{engine="1"} 2') + filler + family(running, " 4"),
        family(running, " 5") + filler + family(waiting, " 6"),
        family(waiting, " 1") + filler + family(running, " 2") + family(lora, adapters),
        family(waiting, " 1") + filler + family(running, " 2") + family(lora, adapters.replace('"a"', '"b"')),
        f"{waiting} 7\n{filler}{running} 8\n",
        f"{waiting} 8\n{filler}{running} 9\n",
        family(waiting, '{engine="0"} 1') + filler + f'{waiting}{{engine="1"}} 2\n' + filler,
        family(waiting, '{engine="0"} 1') + filler + f'{waiting}{{engine="1"}} 3\n' + filler,
    ]
    engine = Engines(ScrapeSettings()).detect(pages[0].encode(), {})
    reader = Reader(engine)
    for page in map(str.encode, pages):
        metrics = reader.read(page, 0)
        assert metrics == engine.read(page), page[:200]
        metrics.waiting = 1000  # Its caller owns what it returns.


def test_it_agrees_on_real_pages_whose_figures_move(shared):
    rng = Random(0)
    for path in sorted((shared / "samples/metrics").glob("*.txt")):
        page = path.read_bytes()
        if engine := Engines(ScrapeSettings()).detect(page, {}):
            reader, seen = Reader(engine), set()
            for _ in range(8):
                page = re.sub(rb"(?m)(?<=[\w}] )\d(?=[\d.]*$)", lambda _: b"%d" % rng.randrange(1, 10), page)
                metrics = reader.read(page, 0)
                assert metrics == engine.read(page), path.name
                seen.add(astuple(metrics))
            assert len(seen) > 1, path.name
