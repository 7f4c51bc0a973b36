"""Ready GGUF files on the hub: which one a tag means, and fetching it with its parts and its projector."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from nspeed import model_cache
from nspeed.convert.mmproj.search import bare_name, is_mmproj
from nspeed.errors import CheckpointError
from nspeed.formats.gguf.reader import PART_SUFFIX, part_path, part_paths
from nspeed.paths import ModelName
from nspeed.utils.hub import MODEL, Snapshot, hub_errors, read_snapshot

DEFAULT_TAG = "Q4_K_M"

# UD- marks Unsloth's mixes.
_TAG = re.compile(r"(?<![A-Z0-9])(UD-)?([IT]?Q\d(_[A-Z0-9]{1,3})*|B?FP?16|FP?32|(MX|NV)FP4(_MOE)?)(?![A-Z0-9])")
# Among types of the same width, the first is the nearest to the default.
_VARIANTS = ("_K_M", "_K", "_K_XL", "_K_L", "_K_S", "_XS", "_NL", "_0", "_1")
_PROJECTOR_TAGS = ("F16", "BF16", "F32", "Q8_0")

log = logging.getLogger("nspeed")


def model_files(files: Iterable[str]) -> list[str]:
    """The models among a repository's files, with a split one under its first part's name."""
    paths = (Path(name) for name in files if name.lower().endswith(".gguf"))
    models = (path for path in paths if _is_model(path.name))
    return sorted({part_path(path, 0).as_posix() for path in models})


def _is_model(name: str) -> bool:
    """Beside the models lie projectors, MTP layers and calibration data. A model's name may mention the last."""
    is_data = "imatrix" in name.lower() and not _TAG.search(name.upper())
    return not (is_data or is_mmproj(name) or name.lower().startswith("mtp-"))


def tag_of(file: str) -> str:
    """The type in the file's name or else its folder's, such as Q4_K_M. Failing that, the name."""
    path = PurePosixPath(PART_SUFFIX.sub("", file))
    for text in (path.stem, str(path.parent)):
        if found := list(_TAG.finditer(text.upper())):
            return found[-1][0]
    return path.stem


def with_tag(files: Collection[str], tag: str) -> list[str]:
    """A tag may leave UD- out, if no file has it without, and may be a file's name."""

    def plain(text: str) -> str:
        return re.sub(r"^FP(?=16|32)", "F", text.upper())

    return (
        [file for file in files if plain(tag_of(file)) == plain(tag)]
        or [file for file in files if plain(tag_of(file)) == f"UD-{plain(tag)}"]
        or [file for file in files if _whole_name(file) in (tag.lower(), f"{tag.lower()}.gguf")]
    )


def _whole_name(file: str) -> str:
    return PART_SUFFIX.sub("", PurePosixPath(file).name).lower()


def _distance_from_default(tag: str) -> tuple[float, int, str]:
    """More bits are better than as many fewer."""
    width = re.search(r"\d+", tag) if _TAG.fullmatch(tag) else None
    bits = int(width[0]) if width else 64
    variant = next((rank for rank, ending in enumerate(_VARIANTS) if tag.endswith(ending)), len(_VARIANTS))
    return bits - 4 if bits >= 4 else 2.5 * (4 - bits), variant, tag


def _choose(name: ModelName, snapshot: Snapshot) -> str:
    repo, models = name.source, model_files(snapshot.files)
    tags = sorted(set(map(tag_of, models)))
    if name.file is not None:
        found = [part_path(Path(name.file), 0).as_posix()] if name.file in snapshot.files else []
    elif name.tag is not None:
        found = with_tag(models, name.tag)
    else:
        found = with_tag(models, min(tags, key=_distance_from_default, default=DEFAULT_TAG))
    snapshot.expect(found, name.file or name.tag or "a GGUF file")
    if not models:
        raise CheckpointError(f"{repo} has no GGUF file of a model. If it is a checkpoint, name it as {repo}.")
    if not found:
        missing = f"file {name.file}" if name.file else f"tag {name.tag}"
        raise CheckpointError(f"{repo} has no {missing}. Name it as {repo}:TAG, with one of {', '.join(tags)}.")
    if len(set(map(_whole_name, found))) > 1:
        choices = ", ".join(f"hf.co/{repo}/{file}" for file in found)
        raise CheckpointError(f"{repo} has several files of {tag_of(found[0])}. Name one: {choices}.")
    # Some repositories have a file both whole and in parts.
    return min(found, key=lambda file: (not (snapshot.folder / file).is_file(), len(file)))


def _projectors(model: str, files: Collection[str]) -> list[str]:
    """One file for each projector that may be the model's. What they hold decides later, at the first image."""

    def name_of(file: str) -> str:
        return bare_name(PurePosixPath(file).name)

    def rank(file: str) -> tuple[bool, int, str]:
        tag, is_beside = tag_of(file).replace("FP", "F"), PurePosixPath(file).parent == PurePosixPath(model).parent
        return not is_beside, (*_PROJECTOR_TAGS, tag).index(tag), file

    best: dict[str, str] = {}
    for file in sorted((file for file in files if is_mmproj(PurePosixPath(file).name)), key=rank):
        best.setdefault(name_of(file), file)
    own = best.get(name_of(model)) or best.get("")
    return [own] if own else list(best.values())


def fetch_gguf(name: ModelName, token: str | None, *, only_floats: bool = False) -> Path:
    """The file in the hub's cache. Its projector comes at once, so that images work offline too."""
    repo = str(name.source)

    def fetch(snapshot: Snapshot) -> tuple[Path, list[str], list[str]]:
        model = _choose(name, snapshot)
        if only_floats and re.search(r"Q\d|FP4", tag_of(model)) and _TAG.fullmatch(tag_of(model)):
            raise CheckpointError(
                f"{repo}:{tag_of(model)} is already quantized, and rounding it again would add to its error. "
                "Name the checkpoint, or a tag such as BF16."
            )
        parts = [part.as_posix() for part in part_paths(Path(model))]
        if missing := [part for part in parts if part not in snapshot.files]:
            snapshot.expect(False, missing[0])
            raise CheckpointError(f"{repo} lacks the part {missing[0]}. Name another tag, or try again later.")
        snapshot.fetch(*parts)
        projectors = _projectors(model, snapshot.files)
        if snapshot.download:
            snapshot.fetch(*projectors)
        elif absent := [file for file in projectors if not (snapshot.folder / file).is_file()]:
            log.info("%s is not downloaded, so for now %s may take no images.", absent[0], repo)
        return snapshot.folder, [*parts, *projectors], model_files(snapshot.files)

    with hub_errors(MODEL, repo, name.revision):
        folder, files, models = read_snapshot(MODEL, repo, name.revision, token, fetch)
    tag, whole = tag_of(files[0]), _whole_name(files[0])
    if any(_whole_name(other) != whole for other in with_tag(models, tag)):
        tag = PurePosixPath(PART_SUFFIX.sub("", files[0])).name
    if name.tag is None and name.file is None:
        log.info("Using %s:%s. Its tags are %s.", repo, tag, ", ".join(sorted(set(map(tag_of, models)))))
    record = model_cache.Record(repo, tag, name.revision, [str((folder / file).absolute()) for file in files])
    model_cache.remember(f"{PurePosixPath(repo).name}-{tag}", [repo, name.revision, "ready", tag], record)
    return folder / files[0]
