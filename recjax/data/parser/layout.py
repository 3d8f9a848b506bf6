"""What a parsed block holds."""

from recjax.data.block import Layout
from recjax.data.columns.schema import Schema


class ParsedLayout(Layout):
    """Keys for every feature, dense values short of standardizing, and what only fitting needs.

    Attributes:
        by_name: The features' slots.
        exact: For each dense column that is fitted, the line of `keys` with the bits of its float64
            values. They are filled and clipped, but not logged; NaN waits for the mean.
        time: The line of `keys` with each row's microseconds since 1970, if there is a time column.
    """

    def __init__(self, schema: Schema):
        features = [column.feature(None) for column in schema.sparse]
        fitted = [column.name for column in schema.dense if column.is_fitted]
        spare = len(fitted) + bool(schema.time)
        super().__init__(features, len(schema.dense), schema=schema, spare_keys=spare)
        first = self.lines[2] - spare
        self.by_name = {slot.feature.name: slot for slot in self.slots}
        self.exact = {name: first + i for i, name in enumerate(fitted)}
        self.time = first + len(fitted) if schema.time else None
