// The Huber line trainer as a plain loop. Sums are double, as a million floats need.
#include <algorithm>
#include <cmath>

template <typename Real>
static void train(const Real* x, const Real* y, long n, Real delta, Real rate, int steps,
                  double* line) {
  Real slope = 0, intercept = 0;
  for (int step = 0; step < steps; ++step) {
    double tilt = 0, lift = 0;
    for (long i = 0; i < n; ++i) {
      Real pull = std::min(std::max(y[i] - (slope * x[i] + intercept), -delta), delta);
      tilt += pull * x[i];
      lift += pull;
    }
    slope += rate * tilt / n;
    intercept += rate * lift / n;
    if (std::hypot(tilt, lift) / n < 1e-8) break;
  }
  line[0] = slope;
  line[1] = intercept;
}

extern "C" void train_float32(const float* x, const float* y, long n, double delta, double rate,
                              int steps, double* line) {
  train<float>(x, y, n, delta, rate, steps, line);
}

extern "C" void train_float64(const double* x, const double* y, long n, double delta, double rate,
                              int steps, double* line) {
  train<double>(x, y, n, delta, rate, steps, line);
}
