// Stands in for <omp.h> in a build without OpenMP. The compiler ignores the pragmas, so every team is one thread.
#pragma once

enum omp_pause_resource_t { omp_pause_soft };

static inline int omp_get_num_threads() { return 1; }
static inline int omp_get_thread_num() { return 0; }
static inline int omp_pause_resource_all(omp_pause_resource_t) { return 0; }
