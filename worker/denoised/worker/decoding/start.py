"""Which strategy a model's rules call for."""

from denoised.worker.card import ModelCard
from denoised.worker.decoding.block import BlockCausal
from denoised.worker.decoding.canvas import RandomCanvas
from denoised.worker.decoding.draft import DraftAndVerify
from denoised.worker.decoding.draws import Draws
from denoised.worker.decoding.full import FullAttention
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
