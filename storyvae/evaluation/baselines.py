"""The rows that a comparison adds: two that need no model, and the papers' own."""

from collections.abc import Sequence

from storyvae.data.readers import Row
from storyvae.data.stories import Story
from storyvae.errors import UserError
from storyvae.evaluation.results import Result
from storyvae.evaluation.systems import System
from storyvae.evaluation.training_set import TrainingSet
from storyvae.metrics.grams import ORDERS

UNRELATED, LOOK_UP = "unrelated human story", "training story with the nearest title"

_COLUMNS = [f"{score}_{n}" for score in ("bleu", "distinct") for n in ORDERS]
# Table 2 of Li et al. (AAAI 2019), and Table 2 of Wang et al. (CCL 2020).
PAPERS: dict[str, dict[str, tuple[float | None, ...]]] = {
    "rocstories": {
        "Li 2019: AS2S": (19.7, 5.42, 1.91, 0.78, 0.28, 1.46, 3.71, 6.92),
        "Li 2019: C-LM": (23.5, 8.32, 3.14, 1.12, 1.34, 10.12, 28.0, 49.3),
        "Li 2019: Cont-AS2S": (23.6, 6.79, 1.86, 0.58, 1.42, 12.3, 32.0, 55.5),
        "Li 2019: CVAE": (25.5, 7.55, 2.31, 0.84, 1.75, 16.8, 49.0, 78.7),
        "Li 2019: AS2S-Cache": (25.7, 8.54, 2.52, 1.15, 1.48, 15.3, 39.6, 63.6),
        "Li 2019: CVAE-Cache": (27.8, 9.52, 3.20, 1.20, 1.61, 17.9, 52.1, 81.6),
        "Wang 2020: S2S": (23.65, 9.30, 4.07, 1.97, 0.90, 4.11, 10.70, 19.37),
        "Wang 2020: AS2S": (24.70, 9.68, 4.27, 2.07, 0.93, 4.53, 11.13, 19.41),
        "Wang 2020: CVAE": (28.53, 10.21, 3.63, 1.39, 1.67, 15.82, 46.88, 76.64),
        "Wang 2020: Plan-and-Write": (27.39, 11.78, 5.57, 2.85, 0.84, 5.15, 14.67, 28.28),
        "Wang 2020: Plan-CVAE*": (29.57, 11.32, 4.43, 1.85, 1.52, 14.13, 42.30, 71.42),
        "Wang 2020: Plan-CVAE": (30.25, 12.05, 4.89, 2.03, 1.75, 16.38, 46.98, 75.73),
        "Wang 2020: human": (None, None, None, None, 2.87, 26.74, 62.92, 86.67),
    },
    "writingprompts": {
        "Li 2019: Hierarchical": (31.1, 6.05, 1.56, 0.33, 0.31, 4.33, 17.9, 40.2),
        "Li 2019: CVAE-Cache": (30.5, 5.89, 1.84, 1.03, 1.02, 11.4, 24.3, 59.2),
    },
    "none": {},
}


_TEST_SETS = {"rocstories": "about 9,800 ROCStories", "writingprompts": "15,138 WritingPrompts"}
_TEST_STORIES = {"rocstories": 9800, "writingprompts": 15_138}
_SIMILAR_COUNT = 0.1  # Distinct falls as stories are added, so it compares only within this share.


def paper_rows(corpus: str) -> list[Result]:
    note = (
        f"The papers' rows are their own figures, on {_TEST_SETS.get(corpus)} titles. Their D "
        "compares only at about that count."
    )
    return [
        Result(
            name,
            {key: x for key, x in zip(_COLUMNS, row, strict=True) if x is not None},
            signature={"paper": note, "stories": str(_TEST_STORIES[corpus])},
        )
        for name, row in PAPERS[corpus].items()
    ]


def comparable(papers: Sequence[Result], results: Sequence[Result]) -> list[Result]:
    """The papers' rows that were scored on about as many stories as every one of `results`."""
    return [
        paper
        for paper in papers
        if all(
            abs(result.scores["stories"] / int(paper.signature["stories"]) - 1) <= _SIMILAR_COUNT
            for result in results
        )
    ]


def baselines(references: Sequence[Row], training: TrainingSet | None) -> list[System]:
    """Each title gets the next title's human story; then the nearest training title's."""
    if len(references) < 2:
        raise UserError("one title has no unrelated story to compare with; give two or more.")
    texts = {UNRELATED: [row.sentences for row in (*references[1:], references[0])]}
    if training:
        texts[LOOK_UP] = training.look_up([row.title for row in references])
    return [
        System.of(
            name,
            references,
            (
                Story(id=row.id, title=row.title, sentences=sentences)
                for row, sentences in zip(references, stories, strict=True)
            ),
        )
        for name, stories in texts.items()
    ]
