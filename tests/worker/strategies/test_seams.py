"""A strategy stays one file: other code asks its traits, and never its name or class."""

import ast
from pathlib import Path

import pytest

import denoised.worker
from denoised.worker.config.card import Traits
from denoised.worker.models.families import FAMILIES, Family
from denoised.worker.strategies.base import STRATEGIES, Strategy
from denoised.worker.strategies.full import FullAttention
from tests.support import cores, kinds

WORKER = Path(denoised.worker.__file__).parent
CLASSES = {base.__name__ for each in STRATEGIES.values() for base in each.__mro__[:-3]}


def strategy_tests(source):
    """The lines that compare, match or look up by a strategy's name, or test its class."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left, _, others):
                tested = [left, *others]
            case ast.Match(subject) | ast.MatchClass(subject):
                tested = [subject]
            case ast.Call(ast.Name("isinstance" | "issubclass"), [_, classes]):
                tested = list(ast.walk(classes))
            case ast.Subscript(table, key) if ast.unparse(table) != "STRATEGIES":
                tested = [key] if ast.unparse(key).endswith(".strategy") else []
            case _:
                continue
        for text in map(ast.unparse, tested):
            if (
                text.endswith(("decoding.strategy", "family.strategy"))
                or text.rpartition(".")[2] in CLASSES
            ):
                yield node.lineno


@pytest.mark.parametrize(
    "code",
    [
        "card.decoding.strategy == 'full'",
        "family.strategy in ('full', 'block')",
        "match card.decoding.strategy:\n case 'full': pass",
        "{'full': 2}[card.decoding.strategy]",
        "isinstance(job.strategy, (Masked, int))",
        "type(strategy) is draft.DraftAndVerify",
        "match strategy:\n case RandomCanvas(): pass",
    ],
)
def test_the_search_finds_each_way_of_testing_a_strategy(code):
    assert list(strategy_tests(code))


def test_no_file_tests_a_strategys_name_or_class():
    found = {
        str(path.relative_to(WORKER))
        for path in WORKER.rglob("*.py")
        if list(strategy_tests(path.read_text()))
    }
    assert found == set()


def test_every_strategy_has_a_family_and_every_family_a_strategy():
    used = {family.strategy for family in FAMILIES.values()}
    used |= {STRATEGIES[name].traits.with_drafter for name in used} - {None}
    assert used == set(STRATEGIES)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_implements_what_its_traits_offer(name):
    strategy = STRATEGIES[name]
    scores = strategy.scoring_span is not Strategy.scoring_span
    assert scores == (strategy.traits.prompt_scoring != "none")
    assert strategy.make_guide is not Strategy.make_guide


def test_a_misspelt_parameter_is_refused_where_it_is_declared():
    with pytest.raises(ValueError, match="blocksize is not a decoding parameter"):
        Traits(parameters=("blocksize",))
    with pytest.raises(ValueError, match="blocksize"):
        Family(None, None, "full", {"blocksize": 4})


def test_a_strategy_with_no_guide_fails_only_the_job_that_has_a_grammar(monkeypatch):
    core, params = kinds.setup("full")
    monkeypatch.setattr(FullAttention, "make_guide", Strategy.make_guide)
    grammar = '{"grammars": [{"lark_grammar": "start: /[ab]+/"}]}'
    params = params | {"max_tokens": 4, "ignore_eos": True}
    guided, free = cores.run(
        core, [(kinds.PROMPT, params | more) for more in ({"grammar": grammar}, {})]
    )
    assert (guided.code, len(free.tokens)) == ("unsupported", 4)
