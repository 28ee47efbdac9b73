"""The ONNX nodes by which `edgerun.nn` tells the compiler where a model decides.

Every marker's first output is a token that only keeps the node alive through tracing.
"""

DOMAIN = "edgerun"

ENTER = "Enter"  # (*arguments) -> (token, *arguments)
EXIT = "Exit"  # (predicate, *results, *otherwise) -> (token, *results)
EXIT_LOOP = "ExitLoop"  # (go_on, *carry) -> (token, *carry)
CHECK = "Check"  # (ok) -> (token)
STALE = "Stale"  # (argument) -> (token, argument); stands for an argument that a branch changed in place
COMPACT = "Compact"  # (keep) -> (token, kept rows' indices then zeros, each row's slot among the kept, count)
