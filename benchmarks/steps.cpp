// Preloaded into the Arm runner, this marks the end of each step of a method for count.c, with the step's position.
#include <dlfcn.h>
#include <executorch/runtime/executor/method.h>
#include <sys/syscall.h>
#include <unistd.h>

using executorch::runtime::Error;
using executorch::runtime::Method;

Error Method::execute_instruction() {
  static const auto execute = reinterpret_cast<Error (*)(Method*)>(
      dlsym(RTLD_NEXT, "_ZN10executorch7runtime6Method19execute_instructionEv"));
  const size_t position = step_state_.instr_idx;
  if (position == 0) syscall(SYS_sched_getparam, SIZE_MAX, nullptr);  // so that copying the inputs is in no step
  const Error error = execute(this);
  syscall(SYS_sched_getparam, position, nullptr);  // refused for its null pointer, so it does nothing
  return error;
}
