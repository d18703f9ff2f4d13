/* The kernel API. Every back end (one library each) exports these functions.
 *
 * A step is dgc_compress, the collectives, then dgc_apply. Each is one call for all tensors.
 * abi.py mirrors the structures, and docs/architecture.md describes the payload. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  DGC_TILE = 1 << 16, /* values that one 16-bit index spans */
  DGC_BUCKETS = 32,   /* values in a sketch */
};

enum dgc_dtype { DGC_FLOAT32, DGC_FLOAT64, DGC_FLOAT16, DGC_BFLOAT16 };

/* How a tensor's values reach the other ranks. */
enum dgc_route {
  DGC_AVERAGED, /* they do not: the gradient is the mean already */
  DGC_EXACT,    /* in the payload, in full precision */
  DGC_ROUNDED,  /* in the payload, one byte each */
  DGC_SUMMED,   /* in the allreduce buffer, with zeros for values not selected */
  DGC_WATCHED,  /* another rank of the host sends them, and keeps their momentum and residual */
};

/* The arrays of one tensor. The last four are float32, or float64 for float64 weights.
 * A null array reads as zeros. A null gradient on the route DGC_AVERAGED skips the tensor. */
enum dgc_column {
  DGC_WEIGHTS,
  DGC_GRADIENT,
  DGC_MASTER,
  DGC_MOMENTUM,
  DGC_VARIANCE,
  DGC_RESIDUAL,
  DGC_COLUMNS
};

enum dgc_status {
  DGC_OK,
  DGC_PLANS_DIFFER,
  DGC_STEPS_DIFFER,
  DGC_WEIGHTS_DIFFER,
  DGC_MALFORMED,
  DGC_DEVICE_ERROR,
};

/* What a call does with one tensor, or with one range of it. */
typedef struct {
  int64_t tensor; /* index into the columns of dgc_call.addresses */
  int64_t first, size;
  int64_t whole; /* the size of the tensor */
  int64_t k;     /* values to select, or 0 for a dense tensor */
  int64_t dtype;
  int64_t route;
  int64_t overshoot; /* rounded values are sent this many percent too large; at most 80 */
  int64_t settings;  /* index into dgc_call.settings */
  int64_t note;      /* index into dgc_call.ledger */
  int64_t sketch;    /* the sketch that it adds to; 0 is the shared one */
  int64_t sender;    /* the one rank whose payload holds it, or -1 for all */
  int64_t shard;     /* the part of the received payloads that holds it */
  /* Byte offsets into that part. For DGC_SUMMED, values_at is into the allreduce buffer. */
  int64_t values_at, ladder_at, starts_at, indices_at;
} dgc_row;

/* The head of a layout. Its rows follow it in memory, and then the `shards + 1` byte offsets
 * that cut one worker's payload into shards. */
typedef struct {
  int64_t rows, tensors;
  int64_t workers; /* the number of payloads that apply must get, or 0 for any */
  /* In a relay, the residuals stand for the weights and there are no gradients. Apply then adds
   * the sum of payloads, which have no header, to them. Compress selects among them. */
  int64_t relay;
  int64_t adam;     /* Adam's formulas, not momentum SGD's */
  int64_t adaptive; /* some settings may ask for a trust ratio */
  int64_t settings; /* length of dgc_call.settings */
  int64_t sketches;
  int64_t shard;  /* the one that compress writes; only the first has room for the sketches */
  int64_t shards; /* apply reads all workers' first shards, then their second ones, and so on */
  int64_t payload_bytes;
  int64_t sum32_size, sum64_size;
  int64_t fingerprint;
} dgc_layout;

/* Hyperparameters, which may change at every step. Switches are 0 or 1. */
typedef struct {
  double lr, momentum, beta2, epsilon;
  double decay;  /* joins the gradient */
  double shrink; /* decoupled decay, which acts on the weights directly */
  double gradient_scale;
  double trust; /* coefficient of the trust ratio, or 0 for none */
  double trust_clip, nesterov;
  double velocity;    /* the learning rate is inside the momentum of dense steps */
  double raw_epsilon; /* epsilon is added before Adam's bias correction, as in Keras */
} dgc_settings;

/* What the kernels remember of a tensor, the same on all ranks. Starts as zeros.
 * Note 0 is about the whole model. */
typedef struct {
  double age;        /* steps taken since the moments began */
  double unit;       /* the factor inside a velocity */
  double compressed; /* the tensor's last step was sparse */
  double weight_norm;
  double local_energy; /* smoothed mean of the squared norms of the ranks' sketches */
  double mean_energy;  /* smoothed squared norm of their mean */
  double spread;       /* local gradient norm over mean gradient norm, or 0 until known */
  double fault;        /* a dgc_status that a device could not return */
} dgc_note;

typedef struct {
  /* In host memory. */
  const dgc_layout* layout;
  void* const* addresses; /* [DGC_COLUMNS][tensors] */
  /* In host or device memory. */
  const dgc_settings* settings;
  /* In device memory. */
  dgc_note* ledger;
  void* payload; /* compress writes this rank's; apply reads all ranks' in order, if not null */
  float* sum32;
  double* sum64;
  void* scratch; /* dgc_scratch_bytes long, 64-byte aligned, with any content */
  void* stream;
  int64_t threads;
  int64_t ranks;
  int64_t step;
  int64_t audit;    /* put a checksum of the weights into the payload */
  int64_t shrunk;   /* the gradients were divided by the model's spread */
  double gain;      /* multiplies all gradients, before clipping */
  double clip_norm; /* 0 for none */
} dgc_call;

#define DGC_EXPORT __attribute__((visibility("default")))

DGC_EXPORT int64_t dgc_scratch_bytes(const dgc_layout* layout);

/* Writes the sum of the squares of all gradients, as one double, to the payload. */
DGC_EXPORT int dgc_measure(const dgc_call* call);

/* Adds the gradients to the residuals, and moves what is due into the payload and sums. */
DGC_EXPORT int dgc_compress(const dgc_call* call);

/* Checks the payloads, then updates the weights. After a failed check it changes no tensor. */
DGC_EXPORT int dgc_apply(const dgc_call* call);

DGC_EXPORT const char* dgc_explain(int status);

#ifdef __cplusplus
}
#endif
