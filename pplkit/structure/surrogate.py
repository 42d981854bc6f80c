"""A normal stand-in for the conditional of a model's effects, at any value of its other variables.

What is quadratic in the effects is kept as it is. The rest reads them through predictors η, and is
replaced by a site h'η - η'Wη / 2 for each row. Predictors of one length, such as those of a mean
and of a scale, are taken to share their rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from pplkit.density.target import GraphTarget
from pplkit.density.variable import Variable
from pplkit.graph.derivatives import gradient
from pplkit.graph.node import Node, const, symbol, work_of
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.linear import scatter
from pplkit.graph.ops.moves import concat, parts_of
from pplkit.graph.rewrite import substitute
from pplkit.structure.curvature import curvature, curvature_work
from pplkit.structure.elimination import UNSOUND, Factorisation, Precision, Updated
from pplkit.structure.links import LinkError, affine_link
from pplkit.structure.pieces import Piece
from pplkit.structure.quadratic import Predictor, decompose, wide_row

# Each predictor costs a second derivative of the likelihood, and an unrolled loop has hundreds.
_MAX_PREDICTORS = 16


def moving_slope(predictor: Predictor, joint: GraphTarget) -> Node:
    """Its slope if that reads other variables, such as a dispersion; a fixed one is all in h."""
    return const(0) if predictor.slope.sources.isdisjoint(joint.inputs) else predictor.slope


class Surrogate:
    """Its nodes read the joint target's inputs, and `sites`.

    Those are, for each of `groups` in turn, every predictor's centre, every h, and W's lower
    triangle. To h is added the slope at the centres, which follows the other variables. It
    raises `LinkError` if factorising its precision would take more work than `most`.
    """

    def __init__(self, joint: GraphTarget, effects: Sequence[Variable], most: float) -> None:
        self.joint, self.effects, self._most = joint, list(effects), most
        self.inputs = [v.free for v in effects]
        self.dim = sum(x.size for x in self.inputs)
        self.x = concat([(x, x.size) for x in self.inputs])
        found = decompose(joint.node, self.inputs)
        if len(found.predictors) > _MAX_PREDICTORS:
            raise LinkError(f"more than {_MAX_PREDICTORS} predictors")
        lengths = dict.fromkeys(p.node.size for p in found.predictors)
        self.groups = [[p for p in found.predictors if p.node.size == n] for n in lengths]
        self._centres = {p.symbol: symbol("centre", p.node.size) for p in found.predictors}
        self.sites: list[Node] = []
        pieces = [*found.pieces, *(piece for group in self.groups for piece in self._sites(group))]
        self.root = self._root([piece for piece in pieces if piece.statistic == "product"])
        slopes = gradient([(piece.total(), const(1)) for piece in pieces], self.inputs)
        self._slope = concat([(s, x.size) for s, x in zip(slopes, self.inputs, strict=True)])

    def _sites(self, group: Sequence[Predictor]) -> Iterator[Piece]:
        size = group[0].node.size
        self.sites += [self._centres[p.symbol] for p in group]
        for p in group:
            self.sites.append(h := symbol("h", size))
            (slope,) = substitute([moving_slope(p, self.joint)], self._centres)
            yield Piece(size, h + slope, "linear", p.node)
        for i, a in enumerate(group):
            for b in group[: i + 1]:
                self.sites.append(w := symbol("w", size))
                if b.symbol in a.slope.sources:
                    yield Piece(size, w * (-0.5 if a is b else -1.0), "product", a.node, b.node)

    def _root(self, products: Sequence[Piece]) -> Factorisation | Updated:
        starts = np.cumsum([0] + [x.size for x in self.inputs]).tolist()
        offsets, parts, wide = dict(zip(self.inputs, starts, strict=False)), [], []
        link = cache(lambda node, size: affine_link(node, offsets).widened(size))
        for piece in products:
            if a := wide_row(piece, offsets):
                row = scatter(a.weight, a.column, self.dim, a.row.size)
                wide.append(row * (-2.0 * piece.weight) ** 0.5)
            else:
                sides = link(piece.arg, piece.size), link(piece.other, piece.size)
                self._require_affordable(curvature_work(*sides))
                parts.append(curvature(*sides, piece.weight, self.dim))
        root: Factorisation | Updated = Factorisation(Precision.of(self.dim, parts))
        for row in wide:
            root = Updated(root, row, self.dim)
        self._require_affordable(work_of([root.log_determinant]))
        return root

    def _require_affordable(self, work: float) -> None:
        if work > self._most:
            raise LinkError("a precision too dear to factorise")

    @cached_property
    def _mean(self) -> Node:
        (shift,) = substitute([self._slope], dict.fromkeys(self.inputs, 0.0))
        return self.root.coloured(self.root.whitened(shift))

    def at(self, u: Node) -> dict[Node, Node]:
        """Each effect, where the standardised coordinates are `u`."""
        parts = parts_of(self._mean + self.root.coloured(u), [x.size for x in self.inputs])
        return dict(zip(self.inputs, parts, strict=True))

    @property
    def standardised(self) -> Node:
        """The inverse of `at`."""
        return -self.root.whitened(self._slope)

    def over_u(self, effects: Mapping[Node, Node]) -> Node:
        """The joint log density at effects that `at` gave, with that map's Jacobian."""
        logp = substitute([self.joint.node], effects)[0] - 0.5 * self.root.log_determinant
        return fn.switch(fn.lt(UNSOUND, self.root.soundness), logp, -np.inf)
