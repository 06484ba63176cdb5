"""Random llama-server commands, for measuring and for the sweep.

They avoid what would make the CPU really compute a whole prompt, which takes hours.
"""

import functools
import random
from dataclasses import dataclass

import current_models
import held_out_models
import models
import more_models
import wider_models
from builder import Model
from simgpu import LAB

RECENT_SHAPES = current_models.MODELS | wider_models.MODELS
SHAPES = models.MODELS | more_models.MODELS | RECENT_SHAPES | held_out_models.MODELS
LANGUAGE_MODELS = [name for name in SHAPES if not name.startswith(("mmproj", "lora"))]
HELD_OUT_MODELS = [name for name in LANGUAGE_MODELS if name in held_out_models.MODELS]
CURRENT_MODELS = [name for name in LANGUAGE_MODELS if name not in HELD_OUT_MODELS]
# Those that the old builds can load.
MAIN_MODELS = [name for name in CURRENT_MODELS if name not in RECENT_SHAPES]
COMPANIONS = {
    "gemma-3-12b-Q4_K_M": "--mmproj mmproj-gemma-3-12b-F16.gguf",
    "mistral-7b-Q4_K_M": "--lora lora-mistral-7b-F16.gguf",
    "llama-3.1-8b-Q4_K_M": "-md llama-3.2-1b-Q8_0.gguf",
    "llama-3.1-8b-Q8_0": "-md llama-3.2-1b-Q8_0.gguf",
    "qwen3-14b-Q4_K_M": "-md qwen2.5-0.5b-Q8_0.gguf",
}
# What the current build can load beside a model, besides those.
CURRENT_COMPANIONS = {
    "llama-3.1-8b-Q4_K_M": ["--spec-type draft-eagle3 -md draft-eagle3-llama-3.1-8b-Q8_0.gguf"],
    "qwen2.5-7b-Q4_K_M": ["--mmproj mmproj-qwen2.5-vl-7b-F16.gguf --image-max-tokens 1024"],
    "qwen3.6-27b-mtp-Q4_K_M": ["--mmproj mmproj-qwen3.6-27b-F16.gguf", "-md draft-dflash-qwen3.6-27b-Q8_0.gguf"],
    "qwen3.6-35b-a3b-mtp-Q4_K_M": ["-md draft-mtp-qwen3.6-35b-a3b-Q4_K_M.gguf"],
    "qwen3.5-9b-mtp-Q4_K_M": ["--mmproj mmproj-qwen3.5-9b-F16.gguf"],
    "gemma-4-12b-Q4_K_M": ["--mmproj mmproj-gemma-4-12b-F16.gguf"],
    "qwen2.5-32b-Q4_K_M": ["--spec-type draft-simple -md qwen2.5-0.5b-Q8_0.gguf"],
    "qwen3.5-2b-mtp-Q8_0": ["--mmproj mmproj-qwen3.5-2b-F16.gguf"],
    "qwen3-8b-Q8_0": ["--spec-type draft-simple -md qwen2.5-0.5b-Q8_0.gguf"],
    "qwen3.5-0.8b-mtp-Q8_0": ["--mmproj mmproj-qwen3.5-0.8b-F16.gguf"],
    "qwen2.5-72b-Q4_K_M": ["--spec-type draft-simple -md qwen2.5-0.5b-Q8_0.gguf"],
    "qwen3.5-14b-mtp-Q4_K_M": ["--mmproj mmproj-qwen3.5-14b-F16.gguf"],
    "qwen2.5-14b-Q4_K_M": ["--spec-type draft-simple -md qwen2.5-0.5b-Q8_0.gguf"],
    "gemma-4-e4b-Q4_K_M": ["--mmproj mmproj-gemma-4-e4b-F16.gguf"],
    "gemma-4-31b-Q4_K_M": [
        "--mmproj mmproj-gemma-4-31b-F16.gguf",
        "--spec-type draft-mtp -md draft-mtp-gemma-4-31b-Q8_0.gguf",
    ],
}
# Flash attention has no GPU kernel for heads of this model's size.
NEVER_FLASHES = "open-llama-3b-F16"


# Older cards read the choice of experts back to the CPU, and the simulator has none to give.
OLD_CARDS = ["1080", "huge-pascal", "huge-volta", "huge-turing"]


@dataclass
class Command:
    model: str
    build: int | str
    flags: str

    def words(self) -> list[str]:
        words = [str(LAB / f"llama-{self.build}/bin/llama-server"), "-m", f"{self.model}.gguf", *self.flags.split()]
        return [str(LAB / "models" / word) if word.endswith(".gguf") else word for word in words]


@functools.cache
def shape(name: str) -> Model:
    return SHAPES[name]()


def cards_for(name: str, cards: list[str]) -> list[str]:
    return [card for card in cards if card not in OLD_CARDS or not shape(name).has("expert_count")]


def must_stay_on_gpus(name: str) -> bool:
    """A recurrent block whose state is in RAM runs on the CPU, but for Qwen's, which is made of plain operations."""
    model = shape(name)
    return model.has("shortconv.l_cache") or model.has("ssm.state_size") and model.arch != "qwen3next"


def draw(rng: random.Random, name: str, gpus: int) -> Command:
    """A command for this model, with `-ngl` and `-c` first."""
    model = shape(name)
    build = 7880 if model.arch == "qwen3next" else rng.choice([6800, 7880, 7880])
    layers = rng.choice([99, 99, 99, rng.randint(model.layers // 2, model.layers)])
    layers = 99 if must_stay_on_gpus(name) else layers
    if model.has("pooling_type"):
        size = rng.choice([512, 2048, 4096, 8192])
        flash = rng.choice(["", "-fa on", "-fa off"])
        return Command(name, build, f"-ngl {layers} -c {size} -b {size} -ub {size} --embeddings {flash}".strip())

    # A cache in RAM is really allocated, so a long context goes only with every layer on a GPU.
    context = rng.choice([2048, 4096, 8192, 10000] + [12288, 16384, 16384, 24576, 32768] * (layers == 99))
    flags = [f"-ngl {layers} -c {context}"]

    def maybe(chance: float, *options: str) -> None:
        if rng.random() < chance:
            flags.append(rng.choice(options))

    if name != NEVER_FLASHES:
        quantised = [f"-fa on -ctk {kind} -ctv {kind}" for kind in ("q8_0", "q4_0")]
        # The engine crashes on a quantised latent cache without flash attention.
        keys_only = "-fa off" if model.has("attention.key_length_mla") else "-fa off -ctk q8_0"
        maybe(
            0.6,
            "-fa off",
            keys_only,
            "-fa on",
            *quantised,
            *["-nkvo -fa on"] * (context <= 4096 and not must_stay_on_gpus(name)),
        )
    maybe(0.4, "-ub 128", "-ub 256", "-b 256", "-ub 1024", "-ub 2048", "-b 4096 -ub 4096")
    maybe(0.35, "-np 1", "-np 2", "-np 4", "-np 8", "-np 3 -kvu")
    if model.has("attention.sliding_window"):
        maybe(0.25, "--swa-full")
    if model.has("expert_count"):
        maybe(0.5, "-cmoe", "-ot ffn_(up|down)_exps=CPU", *[f"-ncmoe {rng.randint(1, model.layers)}"] * 2)
    else:
        maybe(0.1, r"-ot blk\.1[0-9]\.ffn_.*=CPU", "-ot ffn_down=CPU")
    if gpus > 1:
        split = ",".join(str(rng.randint(1, 4)) for _ in range(gpus))
        maybe(0.6, *[f"-ts {split}"] * 3, "-sm row", f"-sm none -mg {rng.randrange(gpus)}")
    if name in COMPANIONS:
        maybe(0.6, COMPANIONS[name])
    return Command(name, build, " ".join(flags))


def draw_current(rng: random.Random, name: str, gpus: int) -> Command:
    """A command for Debian's build, which has longer contexts, more splits and speculation to draw from."""
    model = shape(name)
    if model.has("pooling_type"):
        return Command(name, "debian", draw(rng, name, gpus).flags)
    is_recurrent = model.has("ssm.state_size") or model.has("shortconv.l_cache")
    whole = is_recurrent or rng.random() < 0.8
    layers = 99 if whole else rng.randint(model.layers // 3, model.layers)
    context = rng.choice([4096, 8192, 10000, 16384, 24576, 32768, 49152, 65536] if whole else [2048, 4096, 6000])
    # No request can fill more than the trained length.
    context = min(context, model.trained)
    flags = [f"-ngl {layers} -c {context}"]

    def maybe(chance: float, *options: str) -> bool:
        if drawn := rng.random() < chance:
            flags.append(rng.choice(options))
        return drawn

    unflashed = name == NEVER_FLASHES or context <= 16384 and maybe(0.2, "-fa off")
    if not unflashed:
        maybe(0.4, "-ctk q8_0 -ctv q8_0", "-ctk q8_0 -ctv q8_0", "-ctk q4_0 -ctv q4_0", "-fa on")
    maybe(0.4, "-ub 128", "-ub 256", "-ub 1024", "-ub 1024", "-ub 2048", "-b 4096 -ub 4096")
    maybe(0.5, "-np 1", "-np 1", "-np 2", "-np 4", "-np 8", "-np 3 -kvu")
    if model.has("attention.sliding_window"):
        maybe(0.15, "--swa-full")
    can_divide = whole and not unflashed and divides_by_tensors(model)
    if gpus > 1 and can_divide and maybe(0.25, "-sm tensor"):
        return Command(name, "debian", " ".join(flags))
    if gpus > 1:
        maybe(0.6, "-ts " + ",".join(str(rng.randint(1, 4)) for _ in range(gpus)))
    some = rng.randint(1, model.layers)
    if model.has("expert_count"):
        cached = f"-cmoe --moe-cache-mib {rng.randint(2000, 6000)}"
        in_ram = maybe(0.5, "-cmoe", f"-ncmoe {some}", f"-ncmoe {some}", cached)
    else:
        in_ram = maybe(0.12, f"-ncffn {some}")
    if model.has("nextn_predict_layers") and whole and not in_ram:
        speculations = ["", " --spec-draft-n-max 5", *[" -ctkd q8_0 -ctvd q8_0"] * (not unflashed)]
        if maybe(0.6, *[f"--spec-type draft-mtp{more}" for more in speculations]):
            return Command(name, "debian", " ".join(flags))
    companions = CURRENT_COMPANIONS.get(name, [])
    if name in COMPANIONS:
        companions = [*companions, COMPANIONS[name].replace("-md ", "--spec-type draft-simple -md ")]
    # The largest picture needs 4096 cells in a slot, and tens of GiB of real RAM without flash attention.
    if companions and whole and not in_ram and not unflashed and context > 16384:
        maybe(0.8, *companions)
    return Command(name, "debian", " ".join(flags))


def divides_by_tensors(model: Model) -> bool:
    """The engine refuses `-sm tensor` for some architectures."""
    return model.arch not in (
        "mamba",
        "granitehybrid",
        "nemotron_h",
        "lfm2",
        "deepseek2",
        "olmo2",
        "olmoe",
        "minimax-m2",
    )
