"""The instruction set shared by the assembler and the compiled kernels.

An instruction is a row (op, out, n, a, b, c, d, e) of unsigned integers: where its `n` results
go in memory, then where its operands are, or small numbers such as strides.
"""

# Elementwise on a and b. The "scalar" forms read a single a, or a single b for SUB_FROM.
ADD, ADD_SCALAR, SUB, SUB_SCALAR, SUB_FROM, MUL, MUL_SCALAR = range(7)
COPY, GATHER, SQUARE, RECIPROCAL, SQRT, EXP, LOG, SWITCH, TAKE, SCATTER = range(7, 17)
SPARSE, MATMUL, CHOLESKY, SOLVE, FUNCTION = range(17, 22)
# From here on the arithmetic kernel hands back to its caller.
STOP, CALL, NORMAL, GAMMA, CATEGORY, SLICE, RECORD = range(22, 29)

# The functions behind FUNCTION, in the order that the kernel tests for them.
FUNCTION_NAMES = (
    *("chain", "lt", "le", "eq", "maximum", "minimum", "pow", "sigmoid", "softplus", "log1p"),
    *("gammaln", "psi", "abs", "floor", "trunc", "sign", "isnan", "isinf", "expm1", "log1mexp"),
    *("tanh", "erf", "erfc", "erfcx", "sin", "cos", "div"),
)

# What a slice step keeps for each element, as consecutive arrays; the colour in hand comes last.
WIDTH, ORIGIN, LEVEL, LEFT, RIGHT, LEFT_STEPS, RIGHT_STEPS, PHASE = range(8)
SLICE_FIELDS = 8
