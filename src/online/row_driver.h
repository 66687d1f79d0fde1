/* Runs a row kernel for a call: its arrays, its threads, and the parameter gradients. */
#ifndef BNORM_ONLINE_ROW_DRIVER_H
#define BNORM_ONLINE_ROW_DRIVER_H

#include "method.h"
#include "rows.h"

/* The arrays of a kernel, as sets of 1 << bnorm_row_array. Those in none are scratch. */
typedef struct bnorm_row_uses {
    unsigned read;    /* NULL: 1 for the weight, minus infinity for the threshold, else 0 */
    unsigned updated; /* the caller's state */
    unsigned copied;  /* written, but the caller's must not be; NULL: 0 */
    unsigned summed;  /* they end up as the call's parameter gradients */
} bnorm_row_uses;

/* The table's row kernels if they can serve the call, or else NULL. */
const bnorm_row_kernels *bnorm_row_kernels_for(const bnorm_online_call *call);

/* `rows` comes with the layer's own arrays. Once nothing can fail, the first `snapshot` bytes of
 * the state are copied to the call's `saved`, if it has that. */
bnorm_status bnorm_run_rows(bnorm_online_call *call, bnorm_row_kernel kernel, bnorm_rows *rows,
                            const bnorm_row_uses *uses, size_t snapshot);

#endif
