"""One edit that a contrast measures."""

import dataclasses

from geoprobe.core.patch import Edit
from geoprobe.finders.directions import Direction


@dataclasses.dataclass(frozen=True)
class SteeringTrial:
    """A method's direction at one layer, towards one value, with a coefficient."""

    method: str
    layer: int
    value_index: int
    direction: Direction = dataclasses.field(compare=False)
    coefficient: float = 1.0

    @property
    def edit(self) -> Edit:
        """The edit to apply at `layer`."""
        return self.direction.edit(self.coefficient)

    def scale(self, factor: float) -> "SteeringTrial":
        """Returns a copy whose coefficient is multiplied by `factor`."""
        return dataclasses.replace(self, coefficient=self.coefficient * factor)

    def describe_edit(self) -> list[str | float]:
        """Returns the JSON values that determine the edit, together with the direction's arrays."""
        return [self.layer, self.direction.method, float(self.coefficient)]
