"""Objects as plain records, and the file that holds them."""

from pyro_causalnf.saving.records import from_record, saved_as, to_record
from pyro_causalnf.saving.tensor_file import read_tensor_file, write_tensor_file

__all__ = ["from_record", "read_tensor_file", "saved_as", "to_record", "write_tensor_file"]
