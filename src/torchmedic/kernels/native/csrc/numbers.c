/* Arithmetic on sizes, as Python does it, and the checks that stand for the Python's branches. */
#include <math.h>

#include "executor.h"

static enum status set_integer(struct value *out, int64_t number) {
    out->type = INT64;
    out->rank = 0;
    out->number.integer = number;
    out->data = (char *)&out->number;
    return OK;
}

static enum status set_real(struct value *out, double number) {
    set_integer(out, 0);
    out->type = FLOAT64;
    out->number.real = number;
    return OK;
}

static int are_integers(operands in) {
    return in[0]->type == INT64 && in[1]->type == INT64;
}

/* Whether a double holds the number exactly. */
static int is_exact(const struct value *value) {
    return value->type == FLOAT64 || fabs(real(value)) < 0x1p53;
}

/* (tensor, dimension) */
OPERATOR(size) {
    REQUIRE(is_inside(integer(in[1]), in[0]->rank));
    return set_integer(out, in[0]->sizes[integer(in[1])]);
}

/* (tensor, type of the number) */
OPERATOR(item) {
    REQUIRE(element_count(in[0]) == 1);
    struct value element = {.data = in[0]->data, .type = in[0]->type};
    if (integer(in[1]) == INT64) {
        set_integer(out, 0);
        return copy_into(out, &element);
    }
    float number;
    TRY(copy_into(&(struct value){.data = (char *)&number, .type = FLOAT32}, &element));
    return set_real(out, number);
}

#define ARITHMETIC(name, sign)                                                                     \
    OPERATOR(number_##name) {                                                                      \
        if (!are_integers(in))                                                                     \
            return set_real(out, real(in[0]) sign real(in[1]));                                    \
        int64_t result;                                                                            \
        REQUIRE(!__builtin_##name##_overflow(integer(in[0]), integer(in[1]), &result));            \
        return set_integer(out, result);                                                           \
    }

ARITHMETIC(add, +)
ARITHMETIC(sub, -)
ARITHMETIC(mul, *)

OPERATOR(number_truediv) {
    REQUIRE(real(in[1]) != 0 && is_exact(in[0]) && is_exact(in[1]));
    return set_real(out, real(in[0]) / real(in[1]));
}

OPERATOR(number_floordiv) {
    int64_t a = integer(in[0]), b = integer(in[1]);
    REQUIRE(are_integers(in) && b != 0 && a != INT64_MIN);
    return set_integer(out, a / b - (a % b != 0 && (a < 0) != (b < 0)));
}

OPERATOR(number_mod) {
    int64_t a = integer(in[0]), b = integer(in[1]);
    REQUIRE(are_integers(in) && b != 0 && a != INT64_MIN);
    return set_integer(out, a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0));
}

OPERATOR(number_floor) {
    double number = real(in[0]);
    REQUIRE(fabs(number) < 0x1p53);
    return set_integer(out, (int64_t)floor(number));
}

/* (a, b, what the comparison gave in the trace) */
#define CHECK(name, sign)                                                                          \
    OPERATOR(check_##name) {                                                                       \
        REQUIRE(are_integers(in) || (is_exact(in[0]) && is_exact(in[1])));                         \
        int holds =                                                                                \
            are_integers(in) ? integer(in[0]) sign integer(in[1]) : real(in[0]) sign real(in[1]);  \
        return holds == integer(in[2]) ? OK : DECLINED;                                            \
    }

CHECK(eq, ==)
CHECK(lt, <)
CHECK(le, <=)
