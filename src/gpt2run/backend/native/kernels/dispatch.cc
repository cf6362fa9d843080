// Finds an instruction set's kernels. The build defines GPT2RUN_INSTRUCTION_SETS from the table in
// instruction_sets.py, as X(name, kernels, whether this CPU can run them) for each.
#include <cstring>

#include "kernels.h"

namespace gpt2run {

#define X(name, kernels, supported) extern const Kernels kernels;
GPT2RUN_INSTRUCTION_SETS
#undef X

const Kernels* find_kernels(const char* wanted) {
#define X(name, kernels, supported) \
  if (!std::strcmp(wanted, name) && (supported)) return &kernels;
  GPT2RUN_INSTRUCTION_SETS
#undef X
  return nullptr;
}

}  // namespace gpt2run
