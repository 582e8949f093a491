/* Prints the float32 multiply-adds that one core does in a second, with all operands in registers.
 */
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
/* Enough independent sums to hide the latency, and few enough for 16 registers. */
#define SUMS 12
#define STEPS 2000000
#define TRIES 50

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
static volatile vec opaque;

int main(void) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        vec sums[SUMS], factor = opaque, addend = opaque;
        for (int i = 0; i < SUMS; i++)
            sums[i] = opaque;
        clock_t start = clock();
        for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 16
            for (int i = 0; i < SUMS; i++)
                sums[i] = sums[i] * factor + addend;
        }
        for (int i = 0; i < SUMS; i++)
            opaque = sums[i];
        double rate = (double)STEPS * SUMS * LANES * CLOCKS_PER_SEC / (double)(clock() - start);
        best = rate > best ? rate : best;
    }
    printf("%g\n", best);
}
