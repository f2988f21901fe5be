//! A page of Prometheus text, built from values that are counted elsewhere.

use axum::response::Response;
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use crate::kes::reply;
use kesbox_node::request_metrics::{BOUNDS, Totals};

#[derive(Default)]
pub(super) struct Page(Vec<MetricFamily>);

/// One metric, to which series are added.
pub(super) struct Family<'a>(&'a mut MetricFamily);

impl Page {
    pub(super) fn gauge(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::GAUGE)
    }

    pub(super) fn counter(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::COUNTER)
    }

    pub(super) fn histogram(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::HISTOGRAM)
    }

    pub(super) fn into_reply(mut self) -> Response {
        self.0.retain(|family| !family.get_metric().is_empty());
        let text = TextEncoder.encode_to_string(&self.0).expect("families have names and series");
        reply::typed("text/plain; version=0.0.4; charset=utf-8", text)
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType) -> Family<'_> {
        let family = self.0.push_mut(MetricFamily::default());
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        Family(family)
    }
}

impl Family<'_> {
    /// The value of a metric that has no labels.
    pub(super) fn is(&mut self, value: impl Sample) {
        self.series(&[], value);
    }

    pub(super) fn series(&mut self, labels: &[(&str, &str)], value: impl Sample) -> &mut Self {
        let Some(value) = value.number() else { return self };
        // The encoder reads whichever of the two the family's type names.
        let (mut gauge, mut counter) = (Gauge::default(), Counter::default());
        gauge.set_value(value);
        counter.set_value(value);
        let metric = self.labelled(labels);
        metric.set_gauge(gauge);
        metric.set_counter(counter);
        self
    }

    /// Leaves out the bounds below `finest` microseconds.
    pub(super) fn durations(&mut self, labels: &[(&str, &str)], totals: &Totals, finest: u64) {
        let mut count = 0;
        let buckets = BOUNDS.iter().zip(totals.by_duration).filter_map(|(&bound, in_bucket)| {
            count += in_bucket;
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound as f64 / 1e6);
            bucket.set_cumulative_count(count);
            (bound >= finest).then_some(bucket)
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(totals.by_duration.iter().sum());
        histogram.set_sample_sum(totals.seconds);
        self.labelled(labels).set_histogram(histogram);
    }

    fn labelled(&mut self, labels: &[(&str, &str)]) -> &mut Metric {
        let pairs = labels.iter().map(|&(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_owned());
            pair.set_value(value.to_owned());
            pair
        });
        self.0.mut_metric().push_mut(Metric::from_label(pairs.collect()))
    }
}

/// A value as Prometheus wants it: times in seconds, and nothing for what is unknown.
pub(super) trait Sample {
    fn number(self) -> Option<f64>;
}

macro_rules! samples {
    ($($kind:ty => $number:expr,)*) => {$(
        impl Sample for $kind {
            fn number(self) -> Option<f64> {
                Some($number(self))
            }
        }
    )*};
}

samples! {
    u64 => |count| count as f64,
    usize => |count| count as f64,
    bool => f64::from,
    std::time::Duration => |duration: Self| duration.as_secs_f64(),
    jiff::Timestamp => |time: Self| time.as_second() as f64,
}

impl<T: Sample> Sample for Option<T> {
    fn number(self) -> Option<f64> {
        self?.number()
    }
}
