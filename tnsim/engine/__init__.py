"""Arrays on a device: contraction plans, decompositions, memory. No physics.

Algorithms touch tensors only through the names below.
"""

from tnsim.engine.blocks import charged
from tnsim.engine.bundles import Bundle, Job, bundles
from tnsim.engine.contraction import chain, log_product, log_products, merge, overlap
from tnsim.engine.device import Array, Device
from tnsim.engine.factor import (
    Truncation,
    dominant,
    eigenvalues,
    eigh,
    gram_root,
    isometry,
    qr,
    refined,
    solve,
    svd,
    truncated_svd,
)
from tnsim.engine.gradients import differentiate
from tnsim.engine.limits import blas_threads, parallel_map, resources, stop_if_asked, using
from tnsim.engine.networks import compile_network, contract, contract_scaled
from tnsim.engine.stacks import (
    chunk_counts,
    cut,
    from_arrays,
    join,
    map_stacked,
    members,
    positions,
    stack,
    take,
    to_arrays,
    to_device,
    to_host,
)
from tnsim.engine.tensors import (
    STACK,
    Leg,
    Legs,
    Tensor,
    exp,
    finite,
    fuse,
    gathered,
    hollow,
    largest,
    log,
    norm,
    normalise,
    overlaid,
    random_like,
    reciprocal,
    resize,
    select,
    split,
    sqrt,
    squeeze,
    tensor,
    total,
    trace,
    unsqueeze,
)
