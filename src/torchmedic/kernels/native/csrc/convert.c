#include "convert.h"

#include <math.h>

#include "half.h"

#define EACH for (int64_t i = 0; i < count; i++)
#define AT(kind, data) ((kind *)(data))[i * stride]

static void read_halves(float *target, const uint16_t *source, int type, int64_t stride,
                        int64_t count) {
    for (int64_t done = 0; done < count; done += LANES) {
        uint16_t gathered[LANES];
        int64_t lanes = min(LANES, count - done);
        for (int64_t i = 0; stride != 1 && i < lanes; i++)
            gathered[i] = source[(done + i) * stride];
        store_up_to(target + done,
                    load_as_float(type, stride == 1 ? source + done : gathered, lanes), lanes);
    }
}

void read_floats(float *target, const char *source, int type, int64_t stride, int64_t count) {
    if (stride == 0 && count > 1) {
        read_floats(target, source, type, 1, 1);
        vec value = splat(target[0]);
        for (int64_t i = 0; i < count; i += LANES)
            store_up_to(target + i, value, count - i);
    } else if (type == FLOAT32) {
        EACH target[i] = AT(const float, source);
    } else if (is_float(type)) {
        read_halves(target, (const uint16_t *)source, type, stride, count);
    } else if (type == FLOAT64) {
        EACH target[i] = (float)AT(const double, source);
    } else if (type == INT64) {
        EACH target[i] = (float)AT(const int64_t, source);
    } else if (type == INT32) {
        EACH target[i] = (float)AT(const int32_t, source);
    } else {
        EACH target[i] = AT(const uint8_t, source);
    }
}

/* A float that no integer stands for gives what x86 makes of it. */
static int64_t truncated(double number) {
    return fabs(number) < 0x1p63 ? (int64_t)number : INT64_MIN;
}

void read_integers(int64_t *target, const char *source, int type, int64_t stride, int64_t count) {
    if (type == INT64) {
        EACH target[i] = AT(const int64_t, source);
    } else if (type == INT32) {
        EACH target[i] = AT(const int32_t, source);
    } else if (type == FLOAT64) {
        EACH target[i] = truncated(AT(const double, source));
    } else if (is_float(type)) {
        EACH {
            float number;
            read_floats(&number, source + i * stride * element_bytes(type), type, 1, 1);
            target[i] = truncated(number);
        }
    } else {
        EACH target[i] = AT(const uint8_t, source);
    }
}

void write_floats(char *target, int type, int64_t stride, const float *source, int64_t count) {
    if (type == FLOAT32) {
        EACH AT(float, target) = source[i];
    } else if (type == BOOL) {
        EACH AT(uint8_t, target) = source[i] != 0;
    } else {
        for (int64_t done = 0; done < count; done += LANES) {
            uint16_t halves[LANES];
            store_halves(type, halves, load_up_to(source + done, count - done));
            for (int64_t i = done; i < min(done + LANES, count); i++)
                AT(uint16_t, target) = halves[i - done];
        }
    }
}

void write_integers(char *target, int type, int64_t stride, const int64_t *source, int64_t count) {
    if (type == INT64) {
        EACH AT(int64_t, target) = source[i];
    } else if (type == INT32) {
        EACH AT(uint32_t, target) = (uint32_t)source[i];
    } else if (type == BOOL) {
        EACH AT(uint8_t, target) = source[i] != 0;
    } else {
        EACH AT(uint8_t, target) = (uint8_t)source[i];
    }
}
