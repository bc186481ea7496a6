"""The tuning constants of `sample`, each with its meaning and the reason for its value.

Work is counted in floats computed (`Program.work`), so that a run does not depend on the speed of the machine. One core
computes about 2^31 of them in a second. "sd" is short for standard deviation.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    # ---- Evaluating the density from the host ----

    # The work that takes about as long as the dispatch of one compiled call.
    batch_work: int = 2**19
    # The size of the buffer of points of one call. All of it is copied, however few rows are in use.
    host_floats: int = 2**13
    # The work of a gradient below which a fast compilation matters more than fast code.
    quick_work: int = 2**17
    # Each thread runs its own chains. The number is fixed, so that the result does not depend on the machine.
    threads: int = 2
    # Evaluations that take longer than this are shared among the threads. Shorter ones lose by it.
    threaded_seconds: float = 2e-3
    # The error allowed in the log-density and the whitened score in float32. It changes no moment by 0.1%.
    float32_error: float = 0.02
    # The iterations assumed in the cost of a `while` loop, whose true count the traced program does not show.
    loop_cost: int = 4
    # The iterations that a `while` loop may always take at a point that the search evaluates.
    least_loop_limit: int = 64
    # A point at which a loop needs this many times its iterations at the start counts as outside the support.
    loop_margin: int = 8
    # If the density at the start is not finite after this many iterations, the start is reported as invalid.
    most_loop_limit: int = 2**22

    # ---- The search for modes ----

    # The largest dimension for Newton's method. Above it, the O(d^3) steps would cost more than the chains.
    dense_search_limit: int = 128
    # Up to d = 512, Newton's method is still used if `_unevenness` exceeds this. A random walk has about 1.5.
    uneven_curvature: float = 2.5
    # Newton's method stops after this many steps without a gain in mass. It usually converges in fewer.
    newton_patience: int = 6
    # Where scale parameters are held fixed, as fractions of the way from the start to their optimised values.
    fixed_scale_fractions: tuple[float, ...] = 0.0, 0.4, 0.7
    # The least change of curvature, in conditional sds, that marks a scale. A scale of n coordinates has sqrt(2 n).
    least_scale_response: float = 2.0
    # That change must also be this many times its upper quartile over the coordinates.
    scale_response_ratio: float = 8.0
    # The fall in curvature that marks a noise scale. One that grew fivefold to explain the data has a fall of 25.
    collapsed_curvature: float = 20.0
    # The error of an estimated log-mass inside a funnel: a constant, and a term for each dimension.
    log_mass_error: tuple[float, float] = 3.0, 0.25
    # The largest multiple of Newton's step that the line search tries if the density has a host callback.
    callback_max_step: float = 4.0
    # The work of one step of all the local searches. It makes a round of multistart take about 30 ms.
    multistart_work: int = 2**20
    # The least and the greatest number of local searches in a round.
    num_searches: tuple[int, int] = 16, 1024
    # The least number once a second mode has been found, which suggests that there may be more.
    multimodal_searches: int = 96
    # The distance of the starts from a mode, in sds on each coordinate. They also reach the basins of nearer modes.
    multistart_range: tuple[float, float] = 10.0, 300.0
    # The same for a density with a host callback, which might hang at a distant point.
    callback_multistart_range: tuple[float, float] = 3.0, 30.0
    # Starts are screened above this dimension. Up to it, distant starts find a nearby mode often enough.
    screening_dimension: int = 4
    # The points screened for each local search. Screening takes one evaluation, and a search about 25.
    screened_points: int = 4
    # The distance of the screened points, in sds on each coordinate, at which a nearby mode's basin is widest.
    screening_range: tuple[float, float] = 4.0, 12.0
    # The longest ascent step, as a fraction of the distance to the mode. Longer steps would skip narrow modes.
    ascent_step: float = 0.25
    # The steps of a local search: twice what the most distant start needs to return to the mode.
    ascent_steps: int = 48
    # The steps at which the lower half of the searches may be dropped. A search can reach a peak within 22 steps.
    pruning_steps: tuple[int, ...] = 22, 28, 34, 40
    # This many searches fit in one batch, so they are not pruned further.
    few_searches: int = 32
    # A point within this many sds of a mode belongs to it. The chains explore that far by themselves.
    same_mode_distance: float = 2.0
    # Two peaks are one mode if a path between them dips by less than this in log-density. Chains cross it freely.
    ridge_dip: float = 1.0
    # A mode this far below the heaviest in log-mass is dropped. The estimate of a log-mass can be off by half of it.
    negligible_mass: float = 25.0
    # A mode this far below the heaviest in log-mass would receive no particle.
    unseen_mass: float = 9.0
    # The number of modes is limited because each needs chains to fit its frame.
    max_modes: int = 64
    # The number of modes that a point is tested against for a valley. More distant ones have others in between.
    valley_modes: int = 4
    # The steps of one Newton refinement, and the number of refinements in a row that may find no new mode.
    refinement_limits: tuple[int, int] = 100, 6
    # The same if Newton's method did not converge at the mode, since the searches then end in the neck of a funnel.
    funnel_refinement_limits: tuple[int, int] = 20, 2
    # Refinement also ends after this many fruitless evaluations for each search: a third of the searches' own cost.
    refinement_evaluations: int = 12
    # A search whose whitened score is below this is within 0.05 of its local maximum in log-density.
    stationary_slope: float = 0.3
    # Local maxima count as distinct if their log-densities differ by twice that tolerance.
    distinct_height: float = 0.1
    # This many new maxima in one round suggest many more, and start a scan along a coordinate.
    new_maxima: int = 3
    # With this many maxima in all, the scans are repeated. Mixtures and hidden Markov models have about this many.
    many_maxima: int = 8
    # The points of a scan for each local search. A point takes one evaluation, and a search about forty.
    scan_points: int = 4
    # The search ends after this many scans in a row without new maxima.
    fruitless_scans: int = 4
    # After this many rounds, only a heavier mode prolongs the search.
    max_rounds: int = 48

    # ---- The chains ----

    # On a CPU, the intended work of one gradient of all the chains, and the least and the greatest number of chains.
    cpu_chains: tuple[int, int, int] = 2**20, 16, 128
    # The same on an accelerator, where a kernel launch takes as long as that work.
    accelerator_chains: tuple[int, int, int] = 2**27, 32, 1024
    # The integrator's work for each coordinate and gradient.
    work_per_coordinate: int = 40
    # The work on the scalars of one chain for each gradient.
    work_per_gradient: int = 500
    # The size of the draws that one compiled call returns, which is small enough to stay in the cache.
    block_floats: int = 2**16
    # Extra components of the velocity. Motion at constant speed needs at least two dimensions.
    spare_dimensions: int = 2
    # The scale of the logistic distribution from which each chain draws its log step size.
    step_jitter: float = 0.2
    # The target acceptance probability, its increase after a window in which bias was detected, and its maximum.
    accuracy: tuple[float, float, float] = 0.85, 0.05, 0.96
    # A trajectory whose energy has risen by less than this is still in the bulk of the target.
    plausible_energy: float = 10.0
    # The most steps in a trajectory, which bounds the wait after Ctrl-C.
    max_steps: int = 256
    # How often a transition in which the density raised an exception is retried before the exception is passed on.
    retries: int = 12
    # The number of transitions after which the adaptation rate has halved.
    adaptation_age: float = 8.0
    # The relative jitter of the duration. It avoids resonance, and stays near the optimum for a Gaussian.
    duration_jitter: float = 0.25
    # The learning rate of the log-duration, with which the duration can double in three transitions.
    duration_rate: float = 0.25
    # The adaptation of the duration weights each coordinate by this power of its autocorrelation time.
    slowness_power: float = 3.0
    # The overhead of a transition, in integrator steps: its random numbers, adaptation and running sums.
    transition_cost: float = 0.7
    # Standardised observables are clipped to this, so that their fourth powers fit in float32.
    largest_observable: float = 1e9

    # ---- The preconditioner and the funnel map ----

    # The rank that a frame may have in any dimension.
    least_rank: int = 64
    # The size of a frame. It is dense up to d = 512, and its rank falls above that.
    metric_floats: int = 2**18
    # The number of directions in one matrix product. Fewer would take just as long.
    block_rank: int = 32
    # The least |log stretch| that is kept. A direction with a smaller one costs more than it saves.
    least_stretch: float = 0.25
    # The work of one direction of a frame, for each coordinate and gradient. Matrix products are fast.
    direction_work: float = 0.3
    # The rank doubles if more than this share of the directions are stretched.
    saturation: float = 0.45
    # With this many draws for each dimension, noise stretches no direction, so no draws are held out.
    ample_draws: int = 30
    # With fewer draws than this for each dimension, the directions of high curvature are taken from the Hessian.
    draws_for_curvature: float = 2.0
    # The number of draws over which that Hessian is averaged.
    curvature_draws: int = 3
    # The lower bound on var(x) var(score), for a target with a boundary and for one without.
    variance_floors: tuple[float, float] = 0.25, 1e-6
    # The number of draws to which a frame is fitted. More would improve it by a few percent only.
    fit_rows: int = 768
    # A mode with fewer draws than this keeps its old frame.
    fewest_fit_rows: int = 24
    # The most hyperparameters in the funnel map. If a model has more, the weakest matter little.
    max_hyperparameters: int = 4
    # The number of coordinates that are tested as hyperparameters, at 16 gradients each.
    funnel_candidates: int = 8
    # The change of curvature that makes a candidate. A scale of n coordinates has sqrt(2 n), and they have far less.
    least_funnel_response: float = 0.25
    # The map is fitted out to this many sds of a hyperparameter, which is as far as the chains may go.
    extrapolated_sds: float = 6.0
    # The limits on that distance in log-precision. Further out, the errors of the extrapolation dominate.
    extrapolated_range: tuple[float, float] = 1.5, 4.5
    # The map is refitted if the chains go this many times as far into a funnel as the draws that it was fitted to.
    refit_depth: float = 1.4
    # For a hyperparameter to count, the variances of the log-precisions that it controls must sum to this.
    funnel_strength: float = 0.05
    # The least exponent, for each sd of a hyperparameter. Below it, the terms of the regression are collinear.
    least_exponent: float = 0.03
    # The basis is computed this many sds towards the neck of the funnel, where its errors would matter most.
    basis_depth: float = 1.5
    # The number of draws to which a map is fitted, which is enough for a regression with a dozen terms.
    funnel_rows: int = 256
    # The largest dimension with a basis. The basis is dense, and takes a second to compute at this dimension.
    funnel_basis_limit: int = 1024
    # The work of fitting and evaluating one map, for each dimension.
    funnel_work: int = 2**18
    # The share of the chains' work that those fits may take, beyond a small fixed allowance.
    funnel_share: float = 0.15
    # If the sd of a log-precision is below this, the neck of the funnel does not stop the chains.
    shallow_funnel: float = 0.5
    # If no map helped, each fit is charged this many times, so that a model without a funnel soon stops trying.
    failed_fits: int = 3
    # The factor by which a map, and then its basis, must improve the fit to be worth their cost.
    funnel_penalty: float = 1.15
    # No map is fitted below this coupling, at which a hyperparameter needs two transitions for an effective draw.
    harmless_coupling: float = 1.5
    # No further map is tried once one has reduced the coupling to this power of its original value.
    remaining_coupling: float = 0.35

    # ---- Burn-in and the convergence tests ----

    # The tolerances below are for this many particles. They tighten for more, and do not loosen for fewer.
    usual_particles: int = 256
    # The transitions in the first window. The initial frames are poor, so they are replaced soon.
    first_window: int = 8
    # The ratio of successive window lengths. All the burn-in then costs twice as much as the last window.
    window_growth: float = 1.5
    # The least number of burn-in windows, however good the first ones look.
    least_windows: int = 2
    # A window of up to this length counts as early burn-in.
    early_length: int = 64
    # A window that would have to grow by more than this factor is cheap enough to discard for a better geometry.
    longest_extension: float = 30.0
    # The limits on the growth factor of one extension, since a short window estimates its own precision poorly.
    extension_growth: tuple[float, float] = 1.1, 4.0
    # A costly window grows by its shortfall to this power, since one slow chain can inflate the shortfall threefold.
    extension_power: float = 0.7
    # The effective draws needed for each chain. With fewer, the between-chain variance understates autocorrelation.
    draws_per_chain: float = 5.0
    # The effective draws needed for each particle, in the slowest coordinate and in the median one.
    draws_per_particle: tuple[float, float] = 1.5, 3.0
    # The largest standard error of any one mean, in sds. Each mean is then within 0.1 sd.
    worst_error: float = 0.035
    # Up to this dimension, every product of a coordinate and a score is a control variate.
    quadratic_controls: int = 12
    # Control variates of higher degree are added while the total stays within this, which is up to d = 4.
    higher_controls: int = 64
    # The bound on the root-mean-square error of the means and sds: about a third of that of 256 independent draws.
    error_bound: float = 0.023
    # The gradients, over all chains, after which that bound is dropped, since the tails are too heavy for it.
    precision_gradients: float = 5e6
    # The probability with which the error may exceed that bound.
    precision_risk: float = 0.01
    # A cheap model is run until it has this standard error, which is that of 15,000 independent draws.
    error_if_cheap: float = 0.008
    # It is also run to this many draws, with which the ends of a 99% interval have reliable standard errors.
    draws_if_cheap: int = 5000
    # The amount of work that counts as cheap, which takes about a twentieth of a second.
    cheap_work: int = 2**27
    # A kurtosis above this earns no further draws for the sd, which may not exist.
    heaviest_kurtosis: float = 20.0
    # The mean square of one chain is capped at this many robust sds above the median of the chains.
    outlier_chain_sds: float = 6.0
    # The cap may remove at most this share of a mean square. A larger excess comes from a real tail.
    most_capped: float = 0.25
    # The moments of a derived quantity are matched only if its kurtosis is below this.
    largest_matched_kurtosis: float = 200.0
    # A mode with a smaller weight would receive no particle, so its mixing is not tested.
    rarest_mode: float = 1 / 512
    # The significance level of each test on the chains and on the polish.
    false_alarms: float = 1e-3
    # The drift within a window, in sds, that is tolerated even if it is significant.
    harmless_drift: float = 0.01
    # The tolerated violation of the Stein identity, which corresponds to the relative error of a variance.
    harmless_violation: float = 0.03
    # The significance level of the test for a truncated tail of a hyperparameter. A false alarm only costs time.
    neck_alarms: float = 0.02
    # The density, per sd, at which a tail may be truncated. About 1% of the mass lies beyond such a point.
    harmless_truncation: float = 0.012
    # If the chains do not mix and more than this share of trajectories left the support, the error advises `bounds`.
    boundary_hit_share: float = 0.3
    # The size of the pool of stored draws.
    pool_floats: int = 2**23
    # The limits on the pool's capacity, in draws for each particle.
    pool_per_particle: tuple[int, int] = 10, 32

    # ---- Selection, polish and verification ----

    # The derived quantities that are matched, for each parameter. Larger arrays belong to the likelihood.
    quantities_per_parameter: int = 2
    # This many more are allowed, which matters in a small model.
    spare_quantities: int = 16
    # The largest output of a link function that is matched. It allows a few scales; a long one repeats its input.
    largest_link: int = 32
    # The size of the selection's features other than the moments.
    selection_floats: int = 2**22
    # The number of pairs of coordinates whose products the selection matches.
    selection_products: int = 128
    # The limits on the polish's budget of L-BFGS steps.
    polish_steps: tuple[int, int] = 6, 100
    # With fewer particles there is no polish. They cannot satisfy the Fourier features of even one coordinate.
    fewest_polished: int = 9
    # The share of the chains' work that the polish may take.
    polish_share: float = 0.1
    # Unless it is cheap, the polish stops when the loss has fallen by this factor, which leaves a fifth of the error.
    polish_gain: float = 25.0
    # It also stops if, over this many steps, the loss stays above this fraction of its value.
    polish_plateau: tuple[int, float] = 6, 0.9
    # This power of a coordinate's gradient norm approximates the square root of its curvature.
    polish_scaling_power: float = 0.5
    # The work of the loss for each pair of particles, and for each Fourier feature of each coordinate.
    polish_work: int = 32
    # The size of the L-BFGS history.
    polish_memory_floats: int = 2**21
    # The finite-difference step, in sds. It is large enough for adaptive solvers and float32 data.
    polish_difference: float = 1e-4
    # The fundamental frequency of the Fourier features, in inverse sds. One period spans the bulk of the target.
    polish_frequency: float = 0.8
    # The number of harmonics, with which a 2.5% quantile is accurate to 0.06 sd.
    polish_harmonics: int = 6
    # The decay exponent of the harmonics' weights, so that high frequencies do not limit the step size.
    polish_decay: float = 0.5
    # The linear kernel is used up to d = N times this. Beyond it, an exact covariance makes the radii too similar.
    linear_share: float = 1 / 4
    # The weight of the linear kernel, which counts each pair of coordinates twice.
    linear_weight: float = 0.5
    # The IMQ kernel is used up to this dimension. Beyond it, the kernel mostly measures each particle's own radius.
    radial_limit: int = 8
    # The weight of the IMQ kernel, which makes its term about as large as the additive one.
    radial_weight: float = 4.0
    # The weight of a coordinate's estimated moments. It is low, so that the exact Stein terms take precedence.
    moment_weight: float = 0.3
    # The error that the Stein terms leave in a moment, relative to independent draws. An estimate with a smaller error
    # gets more weight, by the ratio of the variances.
    polished_error: float = 0.15
    # The limit on that ratio. Beyond it, the penalty would slow the descent of the other terms.
    most_moment_gain: float = 10.0
    # The factor on that weight for a derived quantity, which no Stein term constrains.
    quantity_gain: float = 2.0
    # The loss of independent draws is averaged over this many coordinates in all, and at most this many sets of draws.
    baseline_terms: int = 24
    baseline_sets: int = 6
    # The number of test functions in each family that verifies the polish.
    verifying_functions: int = 128
    # The extra error in the moments that the polish may cause, relative to that of as many independent draws.
    harmless_error: float = 0.2

    def gradient_limit(self, cost: float) -> float:
        """The budget of gradients, over all chains: about a minute of work, but from 8 to 60 million."""
        return min(max(2**37 / cost, 8e6), 6e7)


SETTINGS = Settings()
