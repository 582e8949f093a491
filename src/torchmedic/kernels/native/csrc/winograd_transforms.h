/* Winograd's F(tile, 3) along one axis, for tiles of 2 and 4.
 *
 * The interpolation points are 0, +-1 and infinity for tiles of 2, and 0, +-P, +-Q and infinity
 * for tiles of 4. A weight's transform is just its polynomial at each point: the divisors are in
 * the output transform, which keeps the lean kernel cheap. winograd.py has the same points.
 */
#pragma once

#include "vector.h"

#define MAX_TILE 4
#define MAX_SIDE (MAX_TILE + 2)

/* These lose less precision than the usual 1 and 2, and their squares are exact in float32. */
#define P 0.625f
#define Q 1.5f
#define PP (P * P)
#define QQ (Q * Q)

INLINE void transform_input(int tile, const vec *d, vec *out) {
    if (tile == 2) {
        out[0] = d[0] - d[2];
        out[1] = d[2] + d[1];
        out[2] = d[2] - d[1];
        out[3] = d[3] - d[1];
        return;
    }
    vec even_p = d[4] - QQ * d[2], odd_p = d[3] - QQ * d[1];
    vec even_q = d[4] - PP * d[2], odd_q = d[3] - PP * d[1];
    out[0] = d[4] - (PP + QQ) * d[2] + (PP * QQ) * d[0];
    out[1] = even_p + P * odd_p;
    out[2] = even_p - P * odd_p;
    out[3] = even_q + Q * odd_q;
    out[4] = even_q - Q * odd_q;
    out[5] = d[5] - (PP + QQ) * d[3] + (PP * QQ) * d[1];
}

/* For tiles of 4. */
INLINE void transform_weight(const vec *g, vec *out) {
    vec even_p = g[0] + PP * g[2], even_q = g[0] + QQ * g[2];
    out[0] = g[0];
    out[1] = even_p + P * g[1];
    out[2] = even_p - P * g[1];
    out[3] = even_q + Q * g[1];
    out[4] = even_q - Q * g[1];
    out[5] = g[2];
}

INLINE void transform_output(int tile, const vec *m, vec *out) {
    if (tile == 2) {
        out[0] = m[0] + 0.5f * (m[1] + m[2]);
        out[1] = m[3] + 0.5f * (m[1] - m[2]);
        return;
    }
    const float at_0 = 1 / (PP * QQ);
    const float at_p = 1 / (2 * PP * (PP - QQ)), at_q = 1 / (2 * QQ * (QQ - PP));
    vec even_p = m[1] + m[2], odd_p = m[1] - m[2];
    vec even_q = m[3] + m[4], odd_q = m[3] - m[4];
    out[0] = at_0 * m[0] + at_p * even_p + at_q * even_q;
    out[1] = (at_p * P) * odd_p + (at_q * Q) * odd_q;
    out[2] = (at_p * PP) * even_p + (at_q * QQ) * even_q;
    out[3] = m[5] + (at_p * PP * P) * odd_p + (at_q * QQ * Q) * odd_q;
}
