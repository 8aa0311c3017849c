// A qemu plugin that writes a line for each call that xnnquant's Arm runner makes. It ends with the call's instructions.
// Before those comes STEP:INSTRUCTIONS for each step of the method, if steps.cpp marks them.
// Its one argument is log=FILE. Debian has no header for plugins, so what this needs of qemu 7 is declared here.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

int qemu_plugin_version = 1;

struct block;
enum inline_operation { ADD };
extern size_t qemu_plugin_tb_n_insns(const struct block*);
extern void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, struct block*));
extern void qemu_plugin_register_vcpu_tb_exec_inline(struct block*, enum inline_operation, void*, uint64_t);
extern void qemu_plugin_register_vcpu_syscall_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t, uint64_t));

// The system calls that serve as marks, on aarch64: sched_get_priority_min, sched_get_priority_max and sched_getparam.
enum { CALL_STARTS = 126, CALL_ENDS = 125, STEP_ENDS = 121 };

static uint64_t executed, before_this_step;
static FILE* log_file;

static void watch_block(uint64_t plugin, struct block* block) {
  qemu_plugin_register_vcpu_tb_exec_inline(block, ADD, &executed, qemu_plugin_tb_n_insns(block));
}

static void watch_system_call(uint64_t plugin, unsigned processor, int64_t number, uint64_t argument) {
  if (number == CALL_STARTS) executed = before_this_step = 0;
  if (number == STEP_ENDS) {
    fprintf(log_file, "%llu:%llu ", (unsigned long long)argument, (unsigned long long)(executed - before_this_step));
    before_this_step = executed;
  }
  if (number == CALL_ENDS) {
    fprintf(log_file, "%llu\n", (unsigned long long)executed);
    fflush(log_file);
  }
}

int qemu_plugin_install(uint64_t plugin, const void* system, int count, char** arguments) {
  if (count != 1 || !(log_file = fopen(arguments[0] + strlen("log="), "w"))) return 1;
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, watch_block);
  qemu_plugin_register_vcpu_syscall_cb(plugin, watch_system_call);
  return 0;
}
