"""How a round is to be trained: its batch, its periods, and which blocks take each step."""

from dataclasses import dataclass, field

from shoal.service.coordinator.block import BlockHandle


@dataclass(frozen=True)
class RoundPlan:
    batch_size: int
    local_steps: int = 1
    block_rounds: int = 1
    noise_scale: float | None = None
    measure_noise: bool = False
    speeds: dict[str, float] = field(default_factory=dict)
    """The speed of each block that is to take fewer steps, as a share of the fastest block's."""
    largest_pass: int | None = None

    @property
    def steps(self) -> int:
        return self.local_steps * self.block_rounds

    def participants(self, step: int, blocks: list[BlockHandle]) -> list[BlockHandle]:
        """The blocks that train in a step. A slow block's steps are spread evenly, from the first on."""
        speeds = [self.speeds.get(block.name, 1) for block in blocks]
        fastest = max(speeds)
        counts = [max(1, round(self.steps * speed / fastest)) if fastest else self.steps for speed in speeds]
        return [block for block, own in zip(blocks, counts, strict=True) if step * own % self.steps < own]
