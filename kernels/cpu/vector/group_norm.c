/* Group norm. A task is a band of whole groups in one grid, so that vectors run along the channels
 * however few a group has. The backward pass finds the statistics again. */
#include "launch.h"
#include "windows.h"

enum { BAND_COLUMNS = 64, BLOCK_ROWS = 128 };

typedef struct {
    const NppLaunch *launch;
    const NppView *dy, *x, *weight,
        *added;                       /* dy is NULL going forward; `added` is the last input */
    int64_t top, bottom, left, right; /* the ends are excluded */
    int64_t size;                     /* channels in a group */
} Band;

/* Means over each group of a band, where g is dy * weight. */
typedef enum { MEAN, VARIANCE, MEAN_G, MEAN_G_CENTERED, MOMENT_COUNT } Moment;
typedef struct {
    double of[MOMENT_COUNT][BAND_COLUMNS];
} Moments;

static int64_t groups_in_band(const NppLaunch *launch) {
    return most(1, BAND_COLUMNS / (launch->in[0].cols / launch->attrs.groups));
}

/* Each lane gets the value of its channel's group. */
static Vec spread(const Band *band, const double *by_group, int64_t col) {
    Vec values = vec_zero();
    for (int64_t lane = 0; lane < least(LANES, band->right - col); lane++) {
        values[lane] = (float)by_group[(col + lane - band->left) / band->size];
    }
    return values;
}

static void add_lanes(const Band *band, double *by_group, int64_t col, Vec sums) {
    double share = 1 / (double)((band->bottom - band->top) * band->size);
    for (int64_t lane = 0; lane < least(LANES, band->right - col); lane++) {
        by_group[(col + lane - band->left) / band->size] += sums[lane] * share;
    }
}

static Vec weights_at(const Band *band, int64_t col) {
    return vec_read_or(ANY_DTYPE, optional_at(band->weight, 0, 0), col, band->right, 1);
}

/* Finds the mean, or else, from that, the other moments. */
static void find_moments(const Band *band, Moments *moments, bool has_mean) {
    for (int64_t top = band->top; top < band->bottom; top += BLOCK_ROWS) {
        for (int64_t c = band->left; c < band->right; c += LANES) {
            Vec mean = has_mean ? spread(band, moments->of[MEAN], c) : vec_zero();
            Vec sums = vec_zero(), gradients = vec_zero(), products = vec_zero();
            for (int64_t row = top; row < least(top + BLOCK_ROWS, band->bottom); row++) {
                Vec centered = vec_read(row_of(band->x, row), c, band->right) - mean;
                sums += has_mean ? centered * centered : centered;
                if (has_mean && band->dy) {
                    Vec dy = vec_read(row_of(band->dy, row), c, band->right);
                    gradients += dy;
                    products += dy * centered;
                }
            }
            add_lanes(band, moments->of[has_mean ? VARIANCE : MEAN], c, sums);
            if (has_mean && band->dy) {
                add_lanes(band, moments->of[MEAN_G], c, gradients * weights_at(band, c));
                add_lanes(band, moments->of[MEAN_G_CENTERED], c, products * weights_at(band, c));
            }
        }
    }
}

static void write_block(const Band *band, const Moments *moments, int64_t top, int64_t c) {
    const NppView *result = &band->launch->out[0];
    Vec mean = spread(band, moments->of[MEAN], c), weights = weights_at(band, c);
    Vec inverse = spread(band, moments->of[VARIANCE], c) + band->launch->attrs.epsilon;
    for (int lane = 0; lane < LANES; lane++) {
        inverse[lane] = 1 / sqrtf(inverse[lane]);
    }
    Vec mean_gradient = spread(band, moments->of[MEAN_G], c);
    Vec projection = spread(band, moments->of[MEAN_G_CENTERED], c) * inverse * inverse;
    for (int64_t row = top; row < least(top + BLOCK_ROWS, band->bottom); row++) {
        Vec centered = vec_read(row_of(band->x, row), c, band->right) - mean;
        Vec values = band->dy ? vec_read(row_of(band->dy, row), c, band->right) * weights -
                                    mean_gradient - centered * projection
                              : centered * weights;
        Cursor added = optional_at(band->added, band->dy ? row : 0, 0);
        vec_write(row_of(result, row), c, band->right,
                  vec_fma(values, inverse, vec_read_or(ANY_DTYPE, added, c, band->right, 0)));
    }
}

static void normalize_bands(const void *job, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    const NppLaunch *launch = job;
    bool is_back = launch->op == NPP_OP_GROUP_NORM_BACK;
    const NppView *in = launch->in + is_back;
    int64_t size = in[0].cols / launch->attrs.groups, width = groups_in_band(launch) * size;
    int64_t bands = divide_up(in[0].cols, width);
    for (int64_t task = begin; task < end; task++) {
        NppGrid grid = ((const NppGrid *)in[1].data)[task / bands];
        int64_t left = task % bands * width;
        Band band = {.launch = launch,
                     .dy = is_back ? launch->in : NULL,
                     .x = &in[0],
                     .weight = &in[2],
                     .added = &in[3],
                     .top = grid.first,
                     .bottom = grid.first + (int64_t)grid.height * grid.width,
                     .left = left,
                     .right = least(left + width, in[0].cols),
                     .size = size};
        Moments moments = {0};
        find_moments(&band, &moments, false);
        find_moments(&band, &moments, true);
        for (int64_t top = band.top; top < band.bottom; top += BLOCK_ROWS) {
            for (int64_t c = band.left; c < band.right; c += LANES) {
                write_block(&band, &moments, top, c);
            }
        }
    }
}

static void normalize(const NppLaunch *launch, NppCpu *cpu, const NppView *grids) {
    int64_t bands = divide_up(launch->attrs.groups, groups_in_band(launch));
    npp_team_run(cpu->team, normalize_bands, launch, grids->rows * bands, 1);
}

KERNEL(group_norm) {
    normalize(launch, cpu, &launch->in[1]);
}

KERNEL(group_norm_back) {
    normalize(launch, cpu, &launch->in[2]);
}
