"""Keys that say which model is loaded, in what form, and which part of it trains."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lorapipe.config.schema.table import DtypeName, Table
from lorapipe.core.key_marks import SWEEPABLE, OnResume

StorageDtypeName = Literal["uint8", "int8", "float16", "bfloat16", "float32"]


class BitsAndBytes(Table):
    load_in_4bit: Annotated[bool | None, OnResume.FIXED] = None
    """On, unless `load_in_8bit` is."""
    load_in_8bit: Annotated[bool, OnResume.FIXED] = False
    """LLM.int8 instead of four bits."""
    bnb_4bit_quant_type: Annotated[Literal["nf4", "fp4"], OnResume.FIXED] = "nf4"
    """The four-bit number format."""
    bnb_4bit_compute_dtype: Annotated[DtypeName | None, OnResume.FREE] = None
    """The dtype of the matmuls. Default: `model_weight_dtype`."""
    bnb_4bit_use_double_quant: Annotated[bool, OnResume.FIXED] = False
    """Quantize the block scales too, which saves about 0.4 bits a weight."""
    bnb_4bit_quant_storage: Annotated[StorageDtypeName, OnResume.FREE] = "uint8"
    """The dtype of the tensor that holds the packed bits."""
    llm_int8_threshold: Annotated[float, OnResume.FIXED] = Field(default=6.0, ge=0)
    """Activations above this are outliers, and are multiplied unquantized."""
    llm_int8_skip_modules: Annotated[tuple[str, ...], OnResume.FIXED] = ()
    """Modules to leave unquantized, at four bits too. The head and the routers always are."""
    llm_int8_enable_fp32_cpu_offload: Annotated[bool, OnResume.FIXED] = False
    """Must be false: use `offload_mlp_to_cpu`."""
    llm_int8_has_fp16_weight: Annotated[bool, OnResume.FIXED] = False
    """Must be false: it keeps the unquantized weight, and so saves nothing."""

    @property
    def bits(self) -> int | None:
        """4, 8, or None when the table switches both off."""
        return 8 if self.load_in_8bit else None if self.load_in_4bit is False else 4


class HqqSettings(Table):
    nbits: Annotated[Literal[1, 2, 3, 4, 8], OnResume.FIXED] = 4
    """Bits a weight."""
    group_size: Annotated[int, OnResume.FIXED] = Field(default=64, gt=0, multiple_of=8)
    """Weights that share a scale and a zero point."""
    axis: Annotated[Literal[0, 1], OnResume.FIXED] = 0
    """The axis along which groups run."""
    view_as_float: Annotated[bool, OnResume.FREE] = False
    """Hold the packed bits in a tensor of the compute dtype."""
    quant_zero: Annotated[bool | None, OnResume.FREE] = None
    """Retired by HQQ; gets a notice."""
    quant_scale: Annotated[bool | None, OnResume.FREE] = None
    """Retired by HQQ; gets a notice."""


class Hqq(HqqSettings):
    compute_dtype: Annotated[DtypeName | None, OnResume.FREE] = None
    """The dtype of the matmuls. Default: `model_weight_dtype`."""
    skip_modules: Annotated[tuple[str, ...], OnResume.FIXED] = ()
    """Modules to leave unquantized. The head and the routers always are."""
    dynamic_config: Annotated[dict[str, HqqSettings], OnResume.FIXED] = Field(default_factory=dict)
    """Overrides for the modules whose name contains the key."""


class Quantization(Table):
    bnb: BitsAndBytes | None = None
    """Quantize with bitsandbytes."""
    hqq: Hqq | None = None
    """Quantize with HQQ."""

    @property
    def is_on(self) -> bool:
        return bool(self.hqq or (self.bnb and self.bnb.bits))


class RopeScaling(Table):
    type: Literal["linear", "dynamic", "yarn", "dynamic-yarn"]
    """The dynamic kinds scale each row by its own length."""
    factor: float = Field(default=1.0, ge=1)
    """The new context length over the original one."""
    original_max_position_embeddings: PositiveInt | None = None
    """The length that the model was trained at. Default: the model's own."""


class ModelKeys(Table):
    """Model"""

    model: Annotated[str, OnResume.WEIGHTS] = Field(min_length=1)
    """A folder of safetensors weights, or a Hub id."""
    model_revision: Annotated[str | None, OnResume.FIXED] = None
    """The Hub branch, tag or commit."""
    tokenizer: Annotated[str | None, OnResume.DATA] = None
    """A folder or Hub id. Default: the model's."""
    trust_remote_code: Annotated[bool, OnResume.FREE] = False
    """Let the tokenizer run code from its repository. The layers are always Transformers' own."""
    model_weight_dtype: Annotated[DtypeName | None, OnResume.RECIPE] = None
    """Default: bfloat16 on a GPU that has it, float16 on an older one, and float32 on a CPU.
    float16 trains with loss scaling."""
    attn_implementation: Annotated[Literal["auto", "flash_attention_2", "sdpa", "eager"], OnResume.FREE] = "auto"
    """`auto` is variable-length flash attention where the GPU and dtype allow it, and SDPA elsewhere."""
    compile: Annotated[bool | Literal["auto"], OnResume.FREE] = "auto"
    """Compile the layers and the head. `'auto'` does so on an Ampere GPU or later, unless `max_steps` is under 20."""
    fp8_matmul: Annotated[bool, OnResume.RECIPE] = False
    """Multiply by the layers' frozen matrices in FP8, which changes the numbers. The experts and the head are left."""
    load_in_4bit: Annotated[bool, OnResume.FIXED] = False
    """The same as an empty `[quantization.bnb]` table."""
    quantization: Quantization = Quantization()
    """How frozen weights are stored."""
    plugins: Annotated[tuple[str, ...], OnResume.FREE] = ()
    """Python files or module names that every rank imports, with [your own architectures and objectives](python.md)."""

    _commit: str | None = None

    @property
    def revision(self) -> str | None:
        """What the model's files are read at: the commit that the run is pinned to, or else `model_revision`."""
        return self._commit or self.model_revision

    def pinned_to(self, commit: str | None) -> Self:
        """A copy that reads the model at this commit. Its keys stay as the user gave them."""
        pinned = self.model_copy()
        pinned._commit = commit
        return pinned

    @property
    def bnb(self) -> BitsAndBytes | None:
        """The bitsandbytes settings in force, however they were asked for."""
        table = self.quantization.bnb or (BitsAndBytes() if self.load_in_4bit else None)
        return table if table and table.bits else None

    @property
    def effective_quantization(self) -> Quantization:
        """With `load_in_4bit` folded in."""
        return Quantization(bnb=self.bnb, hqq=self.quantization.hqq)

    @property
    def is_quantized(self) -> bool:
        return self.effective_quantization.is_on


class TrainableKeys(Table):
    """What trains"""

    lora_rank: Annotated[PositiveInt, OnResume.FIXED, SWEEPABLE] = 16
    """The rank of each adapter."""
    expert_lora_rank: Annotated[NonNegativeInt | None, OnResume.FIXED, SWEEPABLE] = None
    """The rank of the experts' adapters, at the same scale. 0 leaves the experts without. Default: `lora_rank`."""
    lora_alpha: Annotated[PositiveFloat | None, OnResume.FIXED, SWEEPABLE] = None
    """Adapters are scaled by this over the rank. Default: the rank."""
    lora_dropout: Annotated[float, OnResume.RECIPE, SWEEPABLE] = Field(default=0.0, ge=0, lt=1)
    """Dropout on each adapter's input."""
    lora_weight_dtype: Annotated[DtypeName, OnResume.OPTIMIZER] = "float32"
    """The dtype of the adapters and their optimizer state."""
    target_modules: Annotated[str | tuple[str, ...], OnResume.FIXED] = "all-linear"
    """Module names, or one regular expression. With `full_fine_tune`, substrings of the parameters to train."""
    layers_to_transform: Annotated[str | tuple[NonNegativeInt, ...] | None, OnResume.FIXED] = None
    """The decoder layers to train, as in `'0:3,16:31'`, ends included. Default: all."""
    init_adapter: Annotated[str | None, OnResume.WEIGHTS] = None
    """A PEFT folder to start from. Its rank, alpha and targets apply."""
    use_dora: Annotated[bool, OnResume.FIXED] = False
    """Train each weight's magnitude apart from its direction."""
    use_rslora: Annotated[bool, OnResume.FIXED] = False
    """Scale by alpha over the square root of the rank."""
    modules_to_save: Annotated[tuple[str, ...], OnResume.FIXED] = ()
    """Modules to train whole beside the adapters, such as `embed_tokens` and `lm_head`."""
    scale_weight_norms: Annotated[PositiveFloat | None, OnResume.RECIPE, SWEEPABLE] = None
    """After each step, cap the norm of each adapter's scaled B·A at this."""
    full_fine_tune: Annotated[bool, OnResume.FIXED] = False
    """Train the model's own weights instead of adapters."""
    from_scratch: Annotated[bool, OnResume.FIXED] = False
    """Start from random weights, made from the model's `config.json`. Needs `full_fine_tune`."""
    add_tokens: Annotated[tuple[str, ...], OnResume.FIXED] = ()
    """Special tokens to add to the tokenizer. The embeddings grow where they have no spare rows."""

    @property
    def layer_indices(self) -> tuple[int, ...] | None:
        if not isinstance(self.layers_to_transform, str):
            return self.layers_to_transform
        ranges = [[int(end) for end in part.split(":")] for part in self.layers_to_transform.split(",")]
        return tuple(sorted({index for ends in ranges for index in range(ends[0], ends[-1] + 1)}))


class ContextKeys(Table):
    """Long context"""

    rope_scaling: Annotated[RopeScaling | None, OnResume.FIXED] = None
    """Stretch the rotary positions. Default: what the model has."""
    rope_theta: Annotated[PositiveFloat | None, OnResume.FIXED] = None
    """The rotary base. Default: the model's own."""
    max_position_embeddings: Annotated[PositiveInt | None, OnResume.FIXED] = None
    """The new context length. Default: factor x original, or the original for the dynamic kinds."""
    sliding_window: Annotated[PositiveInt | tuple[PositiveInt, ...] | None, OnResume.RECIPE] = None
    """An attention window for every layer, or a list of windows that the steps cycle through."""
