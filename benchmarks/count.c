// A qemu plugin that writes, for each call that xnnquant's Arm runner makes, how many instructions it took.
// Its one argument is log=FILE. Debian has no header for plugins, so what this needs of qemu 7 is declared here.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

int qemu_plugin_version = 1;

struct block;
extern size_t qemu_plugin_tb_n_insns(const struct block*);
extern void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, struct block*));
extern void qemu_plugin_register_vcpu_tb_exec_cb(struct block*, void (*)(unsigned, void*), int, void*);
extern void qemu_plugin_register_vcpu_syscall_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t));

// The system calls on either side of each call: sched_get_priority_min and sched_get_priority_max, on aarch64.
enum { CALL_STARTS = 126, CALL_ENDS = 125 };

static uint64_t executed;
static FILE* log_file;

static void add_block(unsigned processor, void* instructions) { executed += (uintptr_t)instructions; }

static void watch_block(uint64_t plugin, struct block* block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, add_block, 0, (void*)qemu_plugin_tb_n_insns(block));
}

static void watch_system_call(uint64_t plugin, unsigned processor, int64_t number) {
  if (number == CALL_STARTS) executed = 0;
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
