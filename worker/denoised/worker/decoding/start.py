"""Which strategy a model's rules call for, and which guide keeps it to a grammar."""

from typing import Any

from denoised.worker.card import ModelCard
from denoised.worker.decoding.block import BlockCausal
from denoised.worker.decoding.canvas import RandomCanvas
from denoised.worker.decoding.draft import DraftAndVerify
from denoised.worker.decoding.draws import Draws
from denoised.worker.decoding.full import FullAttention
from denoised.worker.decoding.grammar.canvas import CanvasGuide
from denoised.worker.decoding.grammar.draft import DraftGuide
from denoised.worker.decoding.grammar.guide import Guide
from denoised.worker.decoding.grammar.masked import MaskedGuide
from denoised.worker.decoding.grammar.matcher import Matcher
from denoised.worker.decoding.logprobs import Ledger
from denoised.worker.decoding.masked import Masked
from denoised.worker.decoding.strategy import Strategy
from denoised.worker.decoding.sub_block import SubBlocks
from denoised.worker.messages import Request


def start_strategy(request: Request, card: ModelCard, draws: Draws) -> Strategy:
    match card.rules.strategy:
        case "full":
            return FullAttention(request, card)
        case "block":
            return (SubBlocks if card.rules.sub_blocks else BlockCausal)(request, card)
        case "canvas":
            return RandomCanvas(request, card, draws)
        case "draft":
            return DraftAndVerify(request, card)


def start_guide(strategy: Strategy, matcher: Matcher, ledger: Ledger) -> Guide[Any]:
    if isinstance(strategy, Masked):
        return MaskedGuide(strategy, matcher, ledger)
    if isinstance(strategy, RandomCanvas):
        return CanvasGuide(strategy, matcher, ledger)
    assert isinstance(strategy, DraftAndVerify)
    return DraftGuide(strategy, matcher, ledger)
