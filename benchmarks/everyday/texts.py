"""English sentences for the programs here, from the help topics that ship with Python."""

import itertools
import random
import re
from pydoc_data.topics import topics


def sentences(count: int) -> list[str]:
    prose = " ".join(
        paragraph
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
        if paragraph[:1].isalpha() and "::" not in paragraph
    )
    found = set(re.split(r"(?<=\.) (?=[A-Z])", " ".join(prose.split())))
    usable = sorted(sentence for sentence in found if 20 < len(sentence) < 450)
    random.Random(0).shuffle(usable)
    return list(itertools.islice(itertools.cycle(usable), count))
