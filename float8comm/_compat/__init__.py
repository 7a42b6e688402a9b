"""Every use of a private PyTorch or torchao name, and every difference between their versions."""

from float8comm._compat.autograd import *  # noqa: F403
from float8comm._compat.ddp import *  # noqa: F403
from float8comm._compat.dtensor import *  # noqa: F403
from float8comm._compat.fsdp import *  # noqa: F403
from float8comm._compat.fsdp_patches import *  # noqa: F403
from float8comm._compat.groups import *  # noqa: F403
from float8comm._compat.modules import *  # noqa: F403
from float8comm._compat.operators import *  # noqa: F403
from float8comm._compat.parallel_styles import *  # noqa: F403
from float8comm._compat.patches import *  # noqa: F403
from float8comm._compat.pipelining import *  # noqa: F403
from float8comm._compat.subgroups import *  # noqa: F403
from float8comm._compat.tensors import *  # noqa: F403
