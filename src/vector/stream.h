/* Outputs that would not stay in the cache are written past it, which saves reading them first.
 * Only whole cache lines can be, so the ends of each row or plane need care. */
#ifndef BNORM_VECTOR_STREAM_H
#define BNORM_VECTOR_STREAM_H

#include "map.h"

/* In shorter rows and planes, the ends cost more than the middle saves. */
enum { STREAMED_FROM_ELEMENTS = 1024 / sizeof(element) };

/* Only y or dx is streamed: two streams at the same offset in their pages slow each other down. In
 * place, its lines have been read anyway. */
static bool can_stream(const grid *tile) {
    if (!HAS_STREAMING || !tile->job->plan.stream) return false;
    for (int input = 0; input < BNORM_OUTPUT; input++)
        if (tile->start.at[input] == tile->start.at[BNORM_OUTPUT]) return false;
    return tile->width >= STREAMED_FROM_ELEMENTS && tile->features & TO_OUTPUT;
}

/* The end of a row or plane, held back in case the next one completes its chunk. */
typedef struct seam {
    element *to;
    size_t count;
    element values[CHUNK_ELEMENTS];
} seam;

static bool joins(const seam *held, cursor next) {
    return held->count && held->to + held->count == next.at[BNORM_OUTPUT];
}

/* A store that misses the cache holds up all those behind it. */
static void prefetch_end(const element *from, size_t count) {
    for (size_t j = 0; j < count; j += BNORM_LINE_BYTES / sizeof(element))
        PREFETCH_FOR_WRITING(from + j);
}

/* Of the row or plane with this index, in memory order. */
static stretch middle_of(const grid *tile, size_t index, const seam *held) {
    const size_t row = tile->planes ? index / tile->planes : index;
    const size_t channel = tile->planes ? index % tile->planes : 0;
    const cursor start = advance(advance(tile->start, &tile->row, row), &tile->plane, channel);
    size_t column = CHUNK_ELEMENTS - held->count;
    if (!joins(held, start)) {
        column = elements_before(start.at[BNORM_OUTPUT], BNORM_LINE_BYTES);
        prefetch_end(held->to, held->count);
        prefetch_end(start.at[BNORM_OUTPUT], column);
    }
    return (stretch){start, channel, column, tile->width - (tile->width - column) % CHUNK_ELEMENTS};
}

/* Some columns of a stretch's row, written to `to`. `piece` is a copy of the grid, with one row. */
static void map_end(grid *piece, const grid *tile, const stretch *of, size_t column, size_t end,
                    element *to) {
    if (column == end) return;
    UNROLLED for (int role = 0; role < BNORM_ROLES; role++) piece->start.at[role] =
        of->start.at[role] + column;
    piece->start.at[BNORM_OUTPUT] = to;
    piece->factors.first = tile->factors.first + (tile->planes ? of->channel : column);
    piece->width = end - column;
    map(piece, NULL);
}

static void release(const seam *held) {
    if (held->count) memcpy(held->to, held->values, held->count * sizeof(element));
}

static void map_ends(grid *piece, const grid *tile, const stretch *of, seam *held) {
    element *output = of->start.at[BNORM_OUTPUT];
    if (joins(held, of->start)) {
        map_end(piece, tile, of, 0, of->column, held->values + held->count);
        UNROLLED for (size_t j = 0; j < CHUNK_ELEMENTS; j += 2 * (size_t)LANES) {
            vec pair[2];
            load_pair(held->values + j, pair);
            store_pair(held->to + j, pair, true);
        }
    } else {
        release(held);
        map_end(piece, tile, of, 0, of->column, output);
    }
    held->to = output + of->end;
    held->count = tile->width - of->end;
    map_end(piece, tile, of, of->end, tile->width, held->values);
}

static void stream(const grid *tile) {
    grid piece = *tile;
    piece.rows = piece.end_band = piece.height = piece.tall_bands = 1;
    piece.planes = min_size(tile->planes, 1);
    const size_t count = tile->rows * max_size(tile->planes, 1);
    /* With a second output, one stretch is already as many streams as a core serves well. */
    const size_t apart = tile->features & TO_DRESIDUAL ? count : divide_up(count, STRETCHES);
    seam seams[STRETCHES] = {0};
    for (size_t first = 0; first < apart; first++) {
        stretch stretches[STRETCHES];
        size_t taken = 0;
        for (size_t index = first; index < count; index += apart, taken++)
            stretches[taken] = middle_of(tile, index, &seams[taken]);
        for (size_t k = taken; k < STRETCHES; k++) stretches[k] = (stretch){tile->start, 0, 0, 0};
        map(tile, stretches);
        for (size_t k = 0; k < taken; k++) map_ends(&piece, tile, &stretches[k], &seams[k]);
    }
    for (size_t k = 0; k < STRETCHES; k++) release(&seams[k]);
    finish_streaming();
}

#endif
