"""Many small graphs in one."""

import relay_gym


def side_by_side(graphs):
    """One graph of all their operations, which takes one compilation."""
    builder = relay_gym.GraphBuilder()
    for [node] in (graph.nodes for graph in graphs):
        operands = [
            builder.constant(v.data)
            if v.kind == "constant"
            else builder.input(f"x{len(builder.values)}", *v.type)
            for v in node.inputs
        ]
        builder.add(node.op, *operands, **node.attrs)
    return builder.build()
