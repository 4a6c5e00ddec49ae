//! Object stores that open when a URL first names them.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use object_store::ObjectStore;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use url::{Position, Url};

/// A registry for `RuntimeEnvBuilder::with_object_store_registry` that knows S3, GCS and Azure.
///
/// Settings come from the environment, as in `AWS_REGION`, and then from the options, which have
/// object_store's names. Neither appears in a plan.
#[derive(Default)]
pub struct CloudStores {
    options: Vec<(String, String)>,
    opened: DefaultObjectStoreRegistry,
}

impl CloudStores {
    /// Each store that is opened must know all of `options`.
    pub fn new(options: Vec<(String, String)>) -> Self {
        Self {
            options,
            ..Self::default()
        }
    }

    fn open(&self, bucket: &str, scheme: &str) -> Result<Option<Arc<dyn ObjectStore>>> {
        macro_rules! build {
            ($builder:ident) => {{
                let mut builder = $builder::from_env().with_url(bucket);
                for (name, value) in &self.options {
                    builder = builder.with_config(name.trim().to_lowercase().parse()?, value);
                }
                Some(Arc::new(builder.build()?))
            }};
        }
        Ok(match scheme {
            "s3" | "s3a" => build!(AmazonS3Builder),
            "gs" => build!(GoogleCloudStorageBuilder),
            "az" | "azure" | "abfs" | "abfss" => build!(MicrosoftAzureBuilder),
            _ => None,
        })
    }
}

impl ObjectStoreRegistry for CloudStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.opened.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.opened.get_store(url).or_else(|unknown| {
            let store = self
                .open(&url[..Position::BeforePath], url.scheme())?
                .ok_or(unknown)?;
            self.register_store(url, Arc::clone(&store));
            Ok(store)
        })
    }
}

impl fmt::Debug for CloudStores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CloudStores")
    }
}
