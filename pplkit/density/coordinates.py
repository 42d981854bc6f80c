"""Changes of coordinates, as log densities that wrap another."""

from functools import cached_property

import numpy as np

from pplkit.density.interface import Expression, LogDensity, Target
from pplkit.graph.node import Node
from pplkit.graph.ops.linear import linear
from pplkit.graph.rewrite import substitute
from pplkit.numerics.arrays import Array
from pplkit.numerics.normal import Normal


class Standardised(LogDensity):
    """In the coordinates that make `frame` a standard normal. The constant Jacobian is left out."""

    def __init__(self, inner: LogDensity, frame: Normal) -> None:
        self.inner, self.frame, self.dim = inner, frame, inner.dim

    @property
    def work(self) -> float:
        return self.inner.work + self.frame.root.size

    def logp(self, points: Array) -> Array:
        return self.inner.logp(self.frame.at(points))

    def logp_and_gradient(self, points: Array) -> tuple[Array, Array]:
        values, slopes = self.inner.logp_and_gradient(self.frame.at(points))
        return values, self.frame.pulled_back(slopes)

    def curvature(self, points: Array, directions: Array) -> Array:
        frame = self.frame
        return frame.pulled_back(self.inner.curvature(frame.at(points), frame.offsets(directions)))

    def expression(self, x: Node) -> tuple[Node, Node]:
        mean, root = self.frame.mean, self.frame.root
        if self.frame.is_diagonal:
            value, slopes = self.inner.expression(x * root + mean)
            return value, slopes * root
        value, slopes = self.inner.expression(linear(root, x) + mean)
        return value, linear(root.T, slopes)


class Rounded(LogDensity):
    """Over real coordinates, of which the discrete ones count as the nearest whole number."""

    def __init__(self, inner: Target) -> None:
        self.inner, self.dim = inner, inner.dim

    @property
    def work(self) -> float:
        return self.inner.work

    def rounded(self, points: Array) -> Array:
        return np.where(self.inner.discrete, np.round(points), points)

    def logp(self, points: Array) -> Array:
        return self.inner.logp(self.rounded(points))

    def logp_and_gradient(self, points: Array) -> tuple[Array, Array]:
        return self.inner.logp_and_gradient(self.rounded(points))


class Holding(Target):
    """Over the coordinates not marked `held`, which keep their values in `point`."""

    def __init__(self, inner: Target, held: Array, point: Array) -> None:
        self.inner, self.free, self.point = inner, ~held, point
        sizes = np.bincount(inner.owner[self.free])
        super().__init__(inner.owners(self.free), sizes[sizes > 0].tolist(), point[self.free])
        self.transformed = inner.transformed[self.free]

    def whole(self, points: Array, held: Array | None = None) -> Array:
        """With the held coordinates put back, at their own values or those in `held`."""
        out = np.tile(self.point if held is None else held, (len(points), 1))
        out[:, self.free] = points
        return out

    @property
    def work(self) -> float:
        return self.inner.work

    def logp(self, points: Array) -> Array:
        return self.inner.logp(self.whole(points))

    def logp_and_gradient(self, points: Array) -> tuple[Array, Array]:
        values, slopes = self.inner.logp_and_gradient(self.whole(points))
        return values, slopes[:, self.free]

    def curvature(self, points: Array, directions: Array) -> Array:
        directions = self.whole(directions, np.zeros(self.inner.dim))
        return self.inner.curvature(self.whole(points), directions)[:, self.free]

    def precision_among(self, point: Array, among: Array) -> Array:
        marked = self.whole(among[None], np.zeros(self.inner.dim, bool))[0]
        return self.inner.precision_among(self.whole(point[None])[0], marked)

    def promised_values(self, points: Array) -> Array:
        return self.inner.promised_values(self.whole(points))

    def soundness(self, points: Array) -> Array:
        return self.inner.soundness(self.whole(points))

    def to_model(self, points: Array) -> Array:
        return self.inner.to_model(self.whole(points))[:, self.free]

    def from_model(self, points: Array) -> Array:
        return self.inner.from_model(self.whole(points))[:, self.free]

    @cached_property
    def graph(self) -> Expression | None:
        inner, held = self.inner.graph, self.inner.owners(~self.free)
        if inner is None or not set(held).isdisjoint(self.variables):
            return None
        values = {v.free: self.point[self.inner.slices[v]] for v in held}
        logp, *nodes = substitute([inner.logp, *(n for n, _ in inner.promised.values())], values)
        sizes = (size for _, size in inner.promised.values())
        promised = dict(zip(inner.promised, zip(nodes, sizes, strict=True), strict=True))
        return Expression([v.free for v in self.variables], logp, promised)
