"""Sizes, times and steps in words, and names from the operating system as text."""


def from_system(text: str) -> str:
    """An argument, variable or file name as Unicode. Bytes that the locale could not decode are taken as UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def size(count: float) -> str:
    """Bytes, such as "3.2 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.{0 if count >= 100 else 1}f}".removesuffix(".0") + f" {unit}"


def span(seconds: float) -> str:
    """A rough length of time, such as "40 s", "12 min" or "2.5 h"."""
    if seconds < 120:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f}".removesuffix(".0") + " h"


def step_time(seconds: float) -> str:
    """Like `span`, but down to milliseconds."""
    if seconds < 0.1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.01 else f"{seconds * 1000:.0f} ms"
    return f"{seconds:.2g} s" if seconds < 10 else span(seconds)


def elapsed(seconds: float) -> str:
    """An exact length of time, such as "3m 07s" or "2d 5h"."""
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def at_step(step: int | None, epoch: float | None = None, rank: int | None = None) -> str:
    """Such as " at step 20 of epoch 3 on rank 1", with whatever is known."""
    words = "" if step is None else f" at step {step}"
    if epoch is not None and (step is None or isinstance(epoch, int)):
        words += f" {'in' if step is None else 'of'} epoch {epoch:g}"
    return words if rank is None else f"{words} on rank {rank}"
