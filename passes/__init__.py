"""The passes, one a file, and their standard order."""

from qcompiler.job.context import Pass
from qcompiler.passes.adopt_quantizers import AdoptQuantizers
from qcompiler.passes.apply_rules import ApplyRules
from qcompiler.passes.balance_channels import BalanceChannels
from qcompiler.passes.calibrate import Calibrate
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.passes.centre_logits import CentreLogits
from qcompiler.passes.check_rules import CheckRules
from qcompiler.passes.choose_regions import ChooseRegions
from qcompiler.passes.collapse_linear import CollapseLinear
from qcompiler.passes.collapse_residuals import CollapseResiduals
from qcompiler.passes.correct_activation_biases import CorrectActivationBiases
from qcompiler.passes.correct_biases import CorrectBiases
from qcompiler.passes.correct_second_moments import CorrectSecondMoments
from qcompiler.passes.fit_ranges import FitRanges
from qcompiler.passes.flatten_gathers import FlattenGathers
from qcompiler.passes.fold_batch_norm import FoldBatchNorm
from qcompiler.passes.fuse_attention import FuseAttention
from qcompiler.passes.invert_divisors import InvertDivisors
from qcompiler.passes.lower_gates import LowerGates
from qcompiler.passes.open_gates import OpenGates
from qcompiler.passes.place import Place
from qcompiler.passes.quantize_biases import QuantizeBiases
from qcompiler.passes.refine import Refine
from qcompiler.passes.refit_layers import RefitLayers
from qcompiler.passes.refuse_ops import RefuseOps
from qcompiler.passes.repair import Repair
from qcompiler.passes.rescale_bounded_relus import RescaleBoundedRelus
from qcompiler.passes.rotate_stream import RotateStream
from qcompiler.passes.round_weights import RoundWeights
from qcompiler.passes.scale_inputs import ScaleInputs
from qcompiler.passes.scale_tokens import ScaleTokens
from qcompiler.passes.schedule import Schedule
from qcompiler.passes.search_bits import SearchBits
from qcompiler.passes.share_concat_ranges import ShareConcatRanges
from qcompiler.passes.shift_negative_activations import ShiftNegativeActivations
from qcompiler.passes.shift_softmax_inputs import ShiftSoftmaxInputs
from qcompiler.passes.store_kernels import StoreKernels
from qcompiler.passes.tie_weights import TieWeights
from qcompiler.passes.weigh_by_hessian import WeighByHessian
from qcompiler.passes.widen_values import WidenValues

STANDARD: tuple[Pass, ...] = (
    Canonicalize(),
    ApplyRules(),
    FoldBatchNorm(),
    FlattenGathers(),
    InvertDivisors(),
    CollapseLinear(),
    CollapseResiduals(),
    RescaleBoundedRelus(),
    FuseAttention(),
    RotateStream(),
    ScaleTokens(),
    WidenValues(),
    CentreLogits(),
    LowerGates(),
    OpenGates(),
    BalanceChannels(),
    ShiftNegativeActivations(),
    ShiftSoftmaxInputs(),
    ScaleInputs(),
    AdoptQuantizers(),
    RefuseOps(),
    Place(),
    CheckRules(),
    Calibrate(),
    StoreKernels(),
    ShareConcatRanges(),
    WeighByHessian(),
    SearchBits(),
    TieWeights(),
    FitRanges(),
    RoundWeights(),
    CorrectSecondMoments(),
    CorrectBiases(),
    CorrectActivationBiases(),
    QuantizeBiases(),
    Repair(),
    ChooseRegions(),
    RefitLayers(),
    Refine(),
    Schedule(),
)
