// The two passes of an optimiser step on bf16 matrices, each fused for a CPU. kernels.py describes the arguments.
#include <math.h>
#include <stdint.h>

enum { COLUMNS_AT_ONCE = 64 };
typedef union { float value; uint32_t bits; } Word;

static inline float widen(uint16_t bf16) { return (Word){.bits = (uint32_t)bf16 << 16}.value; }

// Adam on one channel's projection, whose entries lie `step` apart. Writes the norms of Adam's step and of the projection.
static inline void adam(const float *projected, long step, long rank, float *exp_avg, float *exp_avg_sq,
                        const float *constants, float *norms) {
    const float beta1 = constants[0], beta2 = constants[1], epsilon = constants[2];
    float adam_squares = 0, squares = 0;
#pragma omp simd reduction(+ : adam_squares, squares)
    for (long k = 0; k < rank; k++) {
        float x = projected[k * step];
        exp_avg[k] += (1 - beta1) * (x - exp_avg[k]);
        exp_avg_sq[k] = beta2 * exp_avg_sq[k] + (1 - beta2) * x * x;
        float update = exp_avg[k] / (sqrtf(exp_avg_sq[k]) + epsilon);
        adam_squares += update * update;
        squares += x * x;
    }
    norms[0] = sqrtf(adam_squares);
    norms[1] = sqrtf(squares);
}

void norms_of_rows(const uint16_t *gradient, long stride, long channels, long width, const float *signs, long rank,
                   float *exp_avg, float *exp_avg_sq, const float *constants, float *norms) {
#pragma omp parallel for
    for (long j = 0; j < channels; j++) {
        float projected[rank], squares = 0;
        for (long k = 0; k < rank; k++) projected[k] = 0;
        for (long first = 0; first < width; first += rank) {
            long count = width - first < rank ? width - first : rank;
#pragma omp simd reduction(+ : squares)
            for (long k = 0; k < count; k++) {
                float x = widen(gradient[j * stride + first + k]);
                projected[k] += signs[first + k] * x;
                squares += x * x;
            }
        }
        adam(projected, 1, rank, exp_avg + j * rank, exp_avg_sq + j * rank, constants, norms + 3 * j);
        norms[3 * j + 2] = sqrtf(squares);
    }
}

void norms_of_columns(const uint16_t *gradient, long stride, long channels, long width, const float *signs, long rank,
                      float *exp_avg, float *exp_avg_sq, const float *constants, float *norms) {
#pragma omp parallel for
    for (long first = 0; first < channels; first += COLUMNS_AT_ONCE) {
        long count = channels - first < COLUMNS_AT_ONCE ? channels - first : COLUMNS_AT_ONCE;
        float projected[rank * COLUMNS_AT_ONCE], squares[COLUMNS_AT_ONCE] = {0};
        for (long k = 0; k < rank * COLUMNS_AT_ONCE; k++) projected[k] = 0;
        for (long i = 0; i < width; i++)
            for (long c = 0; c < count; c++) {
                float x = widen(gradient[i * stride + first + c]);
                projected[i % rank * COLUMNS_AT_ONCE + c] += signs[i] * x;
                squares[c] += x * x;
            }
        for (long c = 0, j = first; c < count; c++, j++) {
            adam(projected + c, COLUMNS_AT_ONCE, rank, exp_avg + j * rank, exp_avg_sq + j * rank, constants, norms + 3 * j);
            norms[3 * j + 2] = sqrtf(squares[c]);
        }
    }
}

// A factor is one for each row if `column_stride` is 0, and else one for each column.
void flips(const uint16_t *restrict weight, uint16_t *restrict direction, long rows, long columns, const float *factor,
           long row_stride, long column_stride, const uint32_t *noise) {
#pragma omp parallel for
    for (long i = 0; i < rows; i++) {
        const float *factors = factor + i * row_stride;
        for (long j = 0, at = i * columns; j < columns; j++, at++) {
            Word new = {widen(weight[at]) - widen(direction[at]) * (column_stride ? factors[j] : factors[0])};
            direction[at] = (new.bits + noise[at]) >> 16 ^ weight[at];
        }
    }
}
