"""Evaluate once the rows of a sum that are always equal, as for people with like covariates."""

from functools import cache

import numpy as np
import pandas as pd

from pplkit.clock import check_time
from pplkit.graph.node import Node, ancestry, work_of
from pplkit.graph.ops import linear, moves
from pplkit.numerics.arrays import Array

# The work must fall to this share, as a merged sum no longer shares its rows with others.
_WORTHWHILE = 0.8


def merge_equal_rows(output: Node) -> Node:
    """`output`, with each long sum taken over its distinct rows and their counts."""

    @cache
    def keys_of(node: Node) -> Array:
        """Numbers from 0, equal only for rows that are always equal."""
        check_time()
        keys = np.zeros(node.size, np.intp)
        for column in node.op.row_keys(node, keys_of):
            codes, kinds = pd.factorize(column, use_na_sentinel=False)
            keys, kinds = pd.factorize(keys * kinds.size + codes)
            if kinds.size == node.size:
                break
        return keys

    order = ancestry([output])
    if not any(_is_long_sum(node) for node in order):
        return output
    new: dict[Node, Node] = {}
    for node in order:
        keys_of(node)  # in order, so that a long chain of nodes needs no deep recursion
        args = [new.get(arg, arg) for arg in node.args]
        if isinstance(node.op, linear.Linear) and _is_long_sum(node):
            keys = keys_of(node.args[0])
            if (count := keys.max() + 1) <= _WORTHWHILE * keys.size:
                rows = moves.restrict(args[0], np.unique(keys, return_index=True)[1])
                new[node] = linear.linear(node.op.matrix @ linear.picking(keys, count), rows)
                continue
        if any(arg in new for arg in node.args):
            new[node] = node.op.rebuild(node, *args)
    merged = new.get(output, output)
    return merged if work_of([merged]) <= _WORTHWHILE * work_of([output]) else output


def _is_long_sum(node: Node) -> bool:
    summed = isinstance(node.op, linear.Linear) and node.args[0].op.elementwise
    return summed and node.args[0].size >= max(linear.MANY_ROWS, 2 * node.size)
