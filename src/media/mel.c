/* Whisper's log-mel spectrogram. */
#include "media/sound.h"

#include "base/list.h"

#include <kiss_fftr.h>
#include <math.h>

#define TOP_HERTZ 8000.0
#define LEAST_POWER 1e-10F
#define DECADES 8.0F /* that are kept below the loudest */

/* Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above. */
static double mel_to_hertz(double mel) {
    return mel < 15 ? mel * 200 / 3 : 1000 * exp((mel - 15) * log(6.4) / 27);
}

typedef struct {
    int first, last; /* the bins that have weight */
} Band;

typedef struct {
    int bins;
    kiss_fftr_cfg transform;
    Band *bands;    /* [mels] */
    float *weights; /* [mels, bins] */
    float *window, *frame;
    kiss_fft_cpx *spectrum;
} Analyser;

/* Triangles of equal area. */
static void make_bands(const NppMelSettings *settings, Analyser *analyser) {
    double step = (15 + log(TOP_HERTZ / 1000) * 27 / log(6.4)) / (settings->mels + 1);
    int nyquist = settings->rate / 2;
    for (int mel = 0; mel < settings->mels; mel++) {
        double low = mel_to_hertz(mel * step);
        double peak = mel_to_hertz((mel + 1) * step);
        double high = mel_to_hertz((mel + 2) * step);
        Band band = {analyser->bins, -1};
        for (int bin = 0; bin < analyser->bins; bin++) {
            double hertz = (double)bin * nyquist / (analyser->bins - 1);
            double height = fmin((hertz - low) / (peak - low), (high - hertz) / (high - peak));
            if (height > 0) {
                analyser->weights[mel * analyser->bins + bin] = (float)(height * 2 / (high - low));
                band = (Band){bin < band.first ? bin : band.first, bin};
            }
        }
        analyser->bands[mel] = band;
    }
}

/* Frames are centred, and the sound is mirrored at its ends. False if the frame is silent. */
static bool take_frame(Analyser *analyser, int size, const float *samples, int64_t count,
                       int64_t centre) {
    bool is_heard = false;
    for (int i = 0; i < size; i++) {
        int64_t at = llabs(centre - size / 2 + i);
        float sample = samples[at < count ? at : 2 * (count - 1) - at];
        analyser->frame[i] = sample * analyser->window[i];
        is_heard |= sample != 0;
    }
    return is_heard;
}

static float band_power(const Analyser *analyser, int mel) {
    float power = 0;
    for (int bin = analyser->bands[mel].first; bin <= analyser->bands[mel].last; bin++) {
        kiss_fft_cpx value = analyser->spectrum[bin];
        float weight = analyser->weights[mel * analyser->bins + bin];
        power += (value.r * value.r + value.i * value.i) * weight;
    }
    return power;
}

static void analyse(const NppMelSettings *settings, Analyser *analyser, const float *samples,
                    int64_t count, float *features) {
    int64_t frames = count / settings->hop_length;
    float silence = log10f(LEAST_POWER);
    float loudest = silence;
    make_bands(settings, analyser);
    for (int i = 0; i < settings->n_fft; i++) {
        analyser->window[i] = (float)(0.5 - 0.5 * cos(2 * M_PI * i / settings->n_fft));
    }
    for (int64_t frame = 0; frame < frames; frame++) {
        bool is_heard =
            take_frame(analyser, settings->n_fft, samples, count, frame * settings->hop_length);
        if (is_heard) {
            kiss_fftr(analyser->transform, analyser->frame, analyser->spectrum);
        }
        for (int mel = 0; mel < settings->mels; mel++) {
            float power = is_heard ? band_power(analyser, mel) : 0;
            float level = power > LEAST_POWER ? log10f(power) : silence;
            features[mel * frames + frame] = level;
            loudest = level > loudest ? level : loudest;
        }
    }
    for (int64_t i = 0; i < settings->mels * frames; i++) {
        features[i] = ((features[i] > loudest - DECADES ? features[i] : loudest - DECADES) + 4) / 4;
    }
}

bool npp_log_mel(const NppMelSettings *settings, const float *samples, int64_t count,
                 float *features, NppError *error) {
    int bins = settings->n_fft / 2 + 1;
    Analyser analyser = {
        .bins = bins,
        .transform = kiss_fftr_alloc(settings->n_fft, 0, NULL, NULL),
        .bands = npp_zeroed(settings->mels, sizeof(Band), error),
        .weights = npp_zeroed((size_t)settings->mels * bins, sizeof(float), error),
        .window = npp_zeroed(settings->n_fft, sizeof(float), error),
        .frame = npp_zeroed(settings->n_fft, sizeof(float), error),
        .spectrum = npp_zeroed(bins, sizeof(kiss_fft_cpx), error),
    };
    bool ok = analyser.transform && analyser.bands && analyser.weights && analyser.window &&
              analyser.frame && analyser.spectrum;
    if (ok) {
        analyse(settings, &analyser, samples, count, features);
    }
    kiss_fftr_free(analyser.transform);
    free(analyser.bands);
    free(analyser.weights);
    free(analyser.window);
    free(analyser.frame);
    free(analyser.spectrum);
    return ok || npp_fail(error, "not enough memory");
}
