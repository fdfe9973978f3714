/* Recipes that are followed in the background, in the order of their starting. */
#ifndef NPP_MEDIA_JOBS_H
#define NPP_MEDIA_JOBS_H

#include "media/recipe.h"

typedef struct NppMediaJob NppMediaJob;

/* The most threads that decode at once, with the one that waits. */
int npp_media_thread_count(void);

/* Copies the recipe and its strings. The job waits for a thread only if `in_background`. */
NppMediaJob *npp_media_job_new(const NppRecipe *recipe, bool in_background, NppError *error);
/* Does the work itself if no thread has begun it. The values end with the job. */
const float *npp_media_job_wait(NppMediaJob *job, size_t *count, NppError *error);
bool npp_media_job_is_done(NppMediaJob *job);
/* Waits if a thread is at work on it. */
void npp_media_job_free(NppMediaJob *job);

#endif
