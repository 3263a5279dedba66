"""The networks: next-item models and click models. Tasks supply the batches and the losses."""

from tfreq.models.base import SequenceModel
from tfreq.models.baselines.bert4rec import BERT4Rec
from tfreq.models.baselines.bsarec import BSARec
from tfreq.models.baselines.bst import BST
from tfreq.models.baselines.dien import DIEN
from tfreq.models.baselines.diff import DIFF
from tfreq.models.baselines.din import DIN
from tfreq.models.baselines.duorec import DuoRec
from tfreq.models.baselines.fearec import FEARec
from tfreq.models.baselines.fmlprec import FMLPRec
from tfreq.models.baselines.gru4rec import GRU4Rec
from tfreq.models.baselines.hstu import HSTU
from tfreq.models.baselines.pooled import BERT4RecClick, GRU4RecClick, SASRecClick, SumPooling
from tfreq.models.baselines.sasrec import SASRec
from tfreq.models.click_model import ClickModel
from tfreq.models.fedin import FEDIN
from tfreq.models.hytifrec import HyTiFRec
from tfreq.models.next_item_model import NextItemModel

# The models that `--model` can name. Each is configured, trained, exported and tested.
MODELS: tuple[type[SequenceModel], ...] = (
    # Next-item models.
    HyTiFRec,
    GRU4Rec,
    SASRec,
    BERT4Rec,
    FMLPRec,
    DuoRec,
    FEARec,
    BSARec,
    HSTU,
    # Click models.
    FEDIN,
    SumPooling,
    DIN,
    DIEN,
    BST,
    DIFF,
    SASRecClick,
    BERT4RecClick,
    GRU4RecClick,
)

__all__ = [
    "BST",
    "DIEN",
    "DIFF",
    "DIN",
    "FEDIN",
    "HSTU",
    "MODELS",
    "BERT4Rec",
    "BERT4RecClick",
    "BSARec",
    "ClickModel",
    "DuoRec",
    "FEARec",
    "FMLPRec",
    "GRU4Rec",
    "GRU4RecClick",
    "HyTiFRec",
    "NextItemModel",
    "SASRec",
    "SASRecClick",
    "SequenceModel",
    "SumPooling",
]
