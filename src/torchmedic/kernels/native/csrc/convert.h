/* Runs of elements, to and from the two types that are computed in: float32 and int64. */
#pragma once

#include "executor.h"

/* `stride` counts elements. */
void read_floats(float *target, const char *source, int type, int64_t stride, int64_t count);
void read_integers(int64_t *target, const char *source, int type, int64_t stride, int64_t count);
void write_floats(char *target, int type, int64_t stride, const float *source, int64_t count);
void write_integers(char *target, int type, int64_t stride, const int64_t *source, int64_t count);
