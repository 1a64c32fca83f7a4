"""What a walk does with each kind of object: how the object enters the digest, and which others it leads to.

Each visit takes the walk and one object. If it raises, the walk takes the object as one that cannot be checked.

- ``objects``: ordinary objects, compiled ones, generators and loggers.
- ``containers``: lists, sets, dicts and the like.
- ``arrays``: tensors, arrays, buffers and Arrow data.
- ``definitions``: functions, classes and modules.
- ``libraries``: the settings of libraries, whose code is not read.
"""

from unstall._inspect.kinds import Kind
from unstall._inspect.visits import arrays, containers, definitions, objects
from unstall._inspect.walk import VisitTable, Walk

VISITS: VisitTable = {
    Kind.CONSTANT: Walk.add_by_identity,
    Kind.EXTENSIBLE: objects.visit_extensible,
    Kind.LIVE: Walk.add_live,
    Kind.OPAQUE: Walk.add_opaque,
    Kind.GENERATOR: objects.visit_generator,
    Kind.LOGGER: objects.visit_logger,
    Kind.TEXT: objects.visit_text,
    Kind.SEQUENCE: containers.visit_sequence,
    Kind.MAPPING: containers.visit_mapping,
    Kind.TENSOR: arrays.visit_tensor,
    Kind.ARRAY: arrays.visit_array,
    Kind.BUFFER: arrays.visit_buffer,
    Kind.ARROW: arrays.visit_arrow,
    Kind.TOKENIZER: objects.visit_tokenizer,
    Kind.FUNCTION: definitions.visit_function,
    Kind.WRAPPER: definitions.visit_wrapper,
    Kind.CLASS: definitions.visit_class,
    Kind.MODULE: definitions.visit_module,
    Kind.PICKLED: objects.visit_pickled,
    Kind.ATTRIBUTES: objects.visit_attributes,
}
