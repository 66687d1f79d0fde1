/* Outputs that would not stay in the cache are written past it, which saves reading them first.
 * Only whole cache lines can be; the ends of each row or plane are stored as usual. */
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

/* A store that misses the cache holds up all those behind it. */
static void prefetch_end(const element *from, size_t count) {
    for (size_t j = 0; j < count; j += BNORM_LINE_BYTES / sizeof(element))
        PREFETCH_FOR_WRITING(from + j);
}

/* Of the row or plane with this index, in memory order. */
static stretch middle_of(const grid *tile, size_t index) {
    const size_t row = tile->planes ? index / tile->planes : index;
    const size_t channel = tile->planes ? index % tile->planes : 0;
    const cursor start = advance(advance(tile->start, &tile->row, row), &tile->plane, channel);
    const size_t column = elements_before(start.at[BNORM_OUTPUT], BNORM_LINE_BYTES);
    const size_t end = tile->width - (tile->width - column) % CHUNK_ELEMENTS;
    prefetch_end(start.at[BNORM_OUTPUT], column);
    prefetch_end(start.at[BNORM_OUTPUT] + end, tile->width - end);
    return (stretch){start, channel, column, end};
}

/* `piece` is a copy of the tile's grid, with one row. */
static void map_end(grid *piece, const grid *tile, const stretch *of, size_t column, size_t end) {
    if (column == end) return;
    UNROLLED for (int role = 0; role < BNORM_ROLES; role++) piece->start.at[role] =
        of->start.at[role] + column;
    piece->factors.first = tile->factors.first + (tile->planes ? of->channel : column);
    piece->width = end - column;
    map(piece, NULL);
}

static void stream(const grid *tile) {
    grid piece = *tile;
    piece.rows = piece.end_band = piece.height = piece.tall_bands = 1;
    piece.planes = min_size(tile->planes, 1);
    const size_t count = tile->rows * max_size(tile->planes, 1);
    const size_t apart = divide_up(count, STRETCHES);
    for (size_t first = 0; first < apart; first++) {
        stretch stretches[STRETCHES];
        size_t taken = 0;
        for (size_t index = first; index < count; index += apart)
            stretches[taken++] = middle_of(tile, index);
        for (size_t k = taken; k < STRETCHES; k++) stretches[k] = (stretch){tile->start, 0, 0, 0};
        map(tile, stretches);
        for (const stretch *one = stretches; one < stretches + taken; one++) {
            map_end(&piece, tile, one, 0, one->column);
            map_end(&piece, tile, one, one->end, tile->width);
        }
    }
    finish_streaming();
}

#endif
