"""Tasks about the cities of RAVEL (Huang et al. 2024) that a model knows."""

import dataclasses
from pathlib import Path

import numpy as np

import geoprobe as gp
from geoprobe.data.tables.jsonfiles import read_json
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model

_COUNTRY = "Lima is in Peru. {city} is in"
_LANGUAGE = "People in {city} usually speak"


def tasks(model: Model, path: Path, pairs: int) -> tuple[Task, Task]:
    """Those of the country and of the language, each with up to so many pairs.

    A city counts as known if its country's first token is the likeliest of all countries'.
    """
    cities = {name: facts for name, facts in read_json(path)[0].items() if facts.get("Language")}
    spelled = model.tokenizer.words([facts["Country"] for facts in cities.values()])
    firsts = np.array([tokens[0] for tokens in spelled])
    states = model.encode([_COUNTRY.format(city=name) for name in cities])
    countries = np.unique(firsts)
    is_known = countries[model.logits_of(countries.tolist(), states).argmax(1)] == firsts
    known = {
        name: facts for (name, facts), kept in zip(cities.items(), is_known, strict=True) if kept
    }
    print(f"{model.name} knows the country of {len(known):,} of {len(cities):,} cities.")

    def task(name: str, template: str, **more: str) -> Task:
        entry = {"templates": [template], "samples": known, "answer": name.title(), **more}
        return dataclasses.replace(gp.load_task(entry, pairs=pairs // 2), name=name)

    return task("country", _COUNTRY), task("language", _LANGUAGE, separator=",")
